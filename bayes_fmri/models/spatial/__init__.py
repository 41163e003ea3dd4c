"""Gaussian Markov random field and parcel priors on population maps and domain effects."""
