"""What the command line runs: the demo and the batch jobs."""
