"""The five decoding problems, and the splits on which every decoder is compared."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import signal, stats
from sklearn.model_selection import LeaveOneGroupOut, StratifiedKFold

from benchmarks.datasets import data_folder, load_arrays


@dataclass
class Task:
    """Examples, their domains and splits. Standard errors are taken over ``units``."""

    X: np.ndarray
    y: np.ndarray
    domains: pd.DataFrame
    effects: str
    splits: list
    units: np.ndarray
    metric: str = "accuracy"


def pain_trials():
    """High against low heat. Test each run, given 1, 4 or 8 trials a class from other runs."""
    data = load_arrays("pain_trials")
    X, y, subject, run = (data[key][data["y"] != "mid"] for key in ("X", "y", "subject", "run"))
    rng = np.random.default_rng(0)
    splits = []
    for position, target in enumerate(np.unique(subject)):
        for turn, test_run in enumerate(np.unique(run[subject == target])):
            spare = (subject == target) & (run != test_run)
            n_own = (1, 4, 8)[(position + turn) % 3]
            own = [rng.permutation(np.flatnonzero(spare & (y == c)))[:n_own] for c in np.unique(y)]
            train = np.concatenate([np.flatnonzero(subject != target), *own])
            splits.append((train, np.flatnonzero((subject == target) & ~spare)))
    return Task(X, y, pd.DataFrame({"subject": subject}), "subject", splits, subject)


def mdtb_cerebellum():
    """29 conditions. Test each subject's second half; train on the rest."""
    data = load_arrays("mdtb_cerebellum")
    subject, second_half = data["subject"], data["run"] == data["run"].max()
    tests = [(subject == name) & second_half for name in np.unique(subject)]
    splits = [(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]
    domains = pd.DataFrame({"subject": subject})
    return Task(data["X"], data["y"], domains, "subject", splits, subject)


def picture_sentence():
    """Test each study, with its people dropped from training."""
    data = load_arrays("picture_sentence")
    study, subject = data["study"], data["subject"]
    tests = [study == name for name in np.unique(study)]
    splits = [(np.flatnonzero(~np.isin(subject, subject[t])), np.flatnonzero(t)) for t in tests]
    domains = pd.DataFrame({"study": study, "subject": subject})
    return Task(data["X"], data["y"], domains, "study + subject", splits, subject)


def haxby_slice():
    """Eight categories in one subject: block means of z-scored runs. Test each run."""
    folder = data_folder() / "haxby_slice"
    mask = nib.load(folder / "mask.nii.gz").get_fdata() > 0
    X, y, run = [], [], []
    for path, events in zip(
        sorted(folder.glob("*_bold.nii.gz")), sorted(folder.glob("*_events.tsv")), strict=True
    ):
        series = stats.zscore(signal.detrend(nib.load(path).get_fdata()[mask].T, axis=0))
        for block in pd.read_table(events).itertuples():
            first = round(block.onset / 2.5)
            X.append(series[first : first + 9].mean(axis=0))
            y.append(block.trial_type)
            run.append(path.name)
    splits = list(LeaveOneGroupOut().split(X, groups=run))
    domains = pd.DataFrame({"subject": ["sub-1"] * len(y)})
    return Task(np.array(X), np.array(y), domains, "subject", splits, np.array(run))


def abide_cc400():
    """Autism against control from static correlations (0 for a flat region), in five folds."""
    rows, tables = [], []
    for path in sorted((data_folder() / "abide_cc400").glob("*.npz")):
        data = load_arrays("abide_cc400", path.stem)
        tables.append(pd.DataFrame({key: data[key] for key in ("site", "diagnosis")}))
        upper = np.triu_indices(data["data"].shape[1], 1)
        for series in np.split(data["data"], np.cumsum(data["lengths"])[:-1]):
            with np.errstate(invalid="ignore"):
                correlation = np.corrcoef(series.T, dtype=np.float32)
            rows.append(np.nan_to_num(correlation[upper]))
    table = pd.concat(tables, ignore_index=True)
    y = table["diagnosis"].to_numpy(str)
    splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(y, table["site"] + y))
    return Task(np.array(rows), y, table[["site"]], "site", splits, np.arange(len(y)), "AUC")


TASKS = [pain_trials, mdtb_cerebellum, picture_sentence, haxby_slice, abide_cc400]
