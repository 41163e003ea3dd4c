"""The ``bayes-fmri`` command: argument parsing only. The work is in ``bayes_fmri.jobs``."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

_PANEL = "Reading files"

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    help="Hierarchical Bayesian decoding and transient-connectivity mining for fMRI.",
)


def _reading(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel=_PANEL, show_default=False)


def _amount(help: str, **options: Any) -> Any:
    """An option that takes a count, a fraction, or else text such as ``60s``."""

    def parse(text: str) -> int | float | str:
        try:
            return int(text) if text.isdigit() else float(text)
        except ValueError:
            return text

    return Option(help=help, parser=parse, metavar="TEXT", **options)


Images = Annotated[
    list[str], Argument(help="An fMRIPrep or BIDS folder, 4-D runs, or beta images.")
]
Output = Annotated[Path, Option("--output", "-o", help="Folder for the results.")]
Folds = Annotated[int | None, Option(min=2, help="The most folds. Default: one per run, or five.")]
Effects = Annotated[str | None, Option(help="Domain types, such as study/subject.")]
Spatial = Annotated[bool, Option("--spatial", help="Share across neighbouring voxels.")]
Permutations = Annotated[int, Option(min=19, help="Draws for the family-wise map.")]
Seed = Annotated[int, Option(min=0, help="Seed of everything random.")]
Anatomy = Annotated[
    list[str] | None,
    Option(help="What maps are drawn on: an image, mni, or each hemisphere's mesh, left first."),
]

# Options that several commands pass on by name, and only if they were given.
_SHARED: dict[str, Any] = {
    "n_jobs": Annotated[int | None, Option(help="Threads; by default every core.")],
    "overwrite": Annotated[
        bool | None, Option("--overwrite", help="Replace earlier results there.")
    ],
    "events": Annotated[
        list[str] | None,
        _reading("Events files or their folder; for betas, the label table. Default: by name."),
    ],
    "label": Annotated[str | None, _reading("Column of labels. Default: trial_type.")],
    "conditions": Annotated[
        list[str] | None, _reading("Keep this label; repeatable.", "--condition")
    ],
    "metadata": Annotated[Path | None, _reading("Table with a row per image: subject, run, ...")],
    "select": Annotated[list[str] | None, _reading("Keep files named KEY=VALUE; repeatable.")],
    "mask": Annotated[Path | None, _reading("Mask on the images' grid.")],
    "atlas": Annotated[Path | None, _reading("Atlas to average within.")],
    "atlas_labels": Annotated[Path | None, _reading("Table of the atlas's index and name.")],
    "estimate": Annotated[
        Literal["window", "glm", "lss"] | None, _reading("How trials are made. Default: window.")
    ],
    "window": Annotated[
        tuple[float, float] | None, _reading("Start and stop, in seconds after onset.")
    ],
    "hrf": Annotated[Literal["glover", "spm"] | None, _reading("For glm and lss.")],
    "detrend": Annotated[bool | None, _reading("Remove a line from each run. Default: yes.")],
    "standardize": Annotated[bool | None, _reading("Z-score each run. Default: yes.")],
    "high_pass": Annotated[float | None, _reading("Remove drift slower than this many Hz.")],
    "confounds": Annotated[
        list[str] | None, _reading("Confounds files, or none. Default: fMRIPrep's.")
    ],
    "confound_columns": Annotated[
        list[str] | None, _reading("Name or wildcard; repeatable.", "--confound-column")
    ],
    "global_signal": Annotated[
        bool | None, _reading("Regress out the global signal.", "--global-signal")
    ],
    "max_fd": Annotated[
        float | None, _reading("Censor volumes that moved more than this many mm.")
    ],
    "tr": Annotated[float | None, _reading("Seconds per volume, where the files do not say.")],
    "override_tr": Annotated[bool | None, _reading("Trust --tr over the files.", "--override-tr")],
    "start_time": Annotated[
        float | None, _reading("Seconds from the events' zero to the first volume.")
    ],
    "drop_unrecorded": Annotated[
        bool | None, _reading("Leave out events past the end of a run.", "--drop-unrecorded")
    ],
    "keep_zeros": Annotated[
        bool | None, _reading("Exact zeros are values, not missing.", "--keep-zeros")
    ],
}
_FEATURES = ("mask", "atlas", "atlas_labels")
_CLEANING = ("high_pass", "confound_columns", "global_signal", "max_fd")
_TRIALS = ("estimate", "window", "hrf", "detrend", "standardize")
# What the library's messages call some options.
_RENAMED = {"cv": "folds", "n_permutations": "permutations", "n_surrogates": "surrogates"}


def _job(*shared: str) -> Callable[[Callable[..., None]], None]:
    """Register a signature and these ``_SHARED`` options as the command of the job of its name."""

    def register(declared: Callable[..., None]) -> None:
        def command(context: typer.Context, **options: Any) -> None:
            with _reporting(context):
                from bayes_fmri.jobs.output import results_folder

                job = import_module(f"bayes_fmri.jobs.{declared.__name__}")
                arguments = _library_arguments(options)
                output, overwrite = arguments.pop("output"), arguments.pop("overwrite", False)
                with results_folder(output, overwrite, declared.__name__, arguments) as results:
                    job.run(results, **arguments)

        parameters = [Parameter("context", Parameter.POSITIONAL_ONLY, annotation=typer.Context)]
        parameters += signature(declared).parameters.values()
        parameters += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=_SHARED[name])
            for name in dict.fromkeys(["n_jobs", "overwrite", *shared])
        ]
        vars(command)["__signature__"] = Signature(parameters)
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        app.command(declared.__name__, help=declared.__doc__)(command)

    return register


def _all_but(*names: str) -> list[str]:
    return [name for name in _SHARED if name not in names]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(version("bayes-fmri"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    os.environ["MPLBACKEND"] = "Agg"  # Figures go to files, and a compute node has no display.


@app.command()
def demo(context: typer.Context, output: Output = Path("demo_output")) -> None:
    """Run a simulated study from end to end, and write its tables and figures."""
    with _reporting(context):
        from bayes_fmri.jobs.demo import run_demo

        run_demo(output)


@_job(*_SHARED)
def decode(
    images: Images,
    output: Output,
    model: Annotated[
        Literal["lda", "gnb", "regression"] | None,
        Option(help="Default: lda for classes, and regression for a continuous label."),
    ] = None,
    effects: Effects = None,
    spatial: Spatial = False,
    contrast: Annotated[
        list[str] | None,
        Option(help='Map this, as in "face - house"; repeatable. Default: each against the rest.'),
    ] = None,
    leave_out: Annotated[
        str | None, Option(help="run, subject, study, ... or none. Default: run if there are any.")
    ] = None,
    folds: Folds = None,
    permutations: Annotated[int, Option(min=0, help="Reruns with shuffled labels.")] = 0,
    stream: Annotated[
        bool, Option("--stream", help="Fit a file at a time (gnb by default), with no scores.")
    ] = False,
    anatomy: Anatomy = None,
    seed: Seed = 0,
) -> None:
    """Cross-validate a decoder, then save it with its maps."""


@_job(*_all_but(*_FEATURES, *_CLEANING, *_TRIALS))
def predict(
    model: Annotated[Path, Argument(help="A model.nc that was fitted to images.")],
    images: Images,
    output: Output,
    subjects: Annotated[
        Literal["new", "same"] | None,
        Option(help="Whether ids that the model knows are new people here, or the same."),
    ] = None,
    adapt: Annotated[
        bool,
        Option("--adapt", help="First learn each person's offset and scale from these trials."),
    ] = False,
) -> None:
    """Predict new trials, read with the saved model's mask and preprocessing."""


@_job("metadata", "select", "mask", "keep_zeros")
def maps(
    images: Annotated[list[str], Argument(help="Effect maps, or a folder of BIDS statmaps.")],
    output: Output,
    formula: Annotated[
        str | None, Option(help='As in lme4: "group * age + (1 | site)". Default: the mean.')
    ] = None,
    contrast: Annotated[
        list[str] | None,
        Option(help=r'Map this, as in "group\[patient]"; repeatable. Default: each coefficient.'),
    ] = None,
    control: Annotated[
        Literal["fdr", "fwe", "tfce"], Option(help="The error rate that discoveries hold.")
    ] = "fdr",
    alpha: Annotated[float, Option(help="Its level.")] = 0.05,
    alternative: Annotated[
        Literal["two-sided", "greater", "less"], Option(help="The signs that count.")
    ] = "two-sided",
    spatial: Spatial = False,
    permutations: Permutations = 4999,
    anatomy: Anatomy = None,
    seed: Seed = 0,
    table: Annotated[Path | None, _reading("Table with a row per map.")] = None,
    variances: Annotated[
        list[str] | None, _reading("Variance maps, or none. Default: those beside the maps.")
    ] = None,
) -> None:
    """Fit a group model to effect maps, and write its contrasts and their clusters."""


@_job(*_all_but("atlas", "atlas_labels"))
def searchlight(
    images: Images,
    output: Output,
    model: Annotated[Literal["gnb", "lda"], Option(help="The decoder.")] = "gnb",
    radius: Annotated[float, Option(help="Of a sphere, in millimetres.")] = 10.0,
    atlas: Annotated[Path | None, Option(help="Decode in its regions, not in spheres.")] = None,
    separately: Annotated[
        bool, Option("--separately", help="Fit each person on their own trials alone.")
    ] = False,
    effects: Effects = None,
    leave_out: Annotated[
        str | None, Option(help="run, subject, study, ... Default: run if there are any.")
    ] = None,
    folds: Folds = None,
    control: Annotated[
        Literal["fwe", "tfce", "none"], Option(help="The family-wise test against chance.")
    ] = "fwe",
    permutations: Permutations = 4999,
    anatomy: Anatomy = None,
    seed: Seed = 0,
) -> None:
    """Map where the classes can be decoded, and in how many people."""


@_job("select", *_FEATURES, "confounds", *_CLEANING, "override_tr")
def mine(
    files: Annotated[list[str], Argument(help="Region time series, images, or their folder.")],
    output: Output,
    window: Annotated[
        str | None,
        _amount("Volumes, seconds as in 60s, or auto. By default 30; for features, auto."),
    ] = None,
    step: Annotated[str, _amount("Between the starts of windows, likewise.")] = "5",
    threshold: Annotated[
        str | None,
        _amount(
            "The r that every pair must reach, negative for anticorrelation, or SDs above "
            "its own as in 1.5sd. By default 0.7; for features, 1.5sd."
        ),
    ] = None,
    min_support: Annotated[
        str | None, _amount("A count of windows such as 250, or a fraction such as 0.05.")
    ] = None,
    max_size: Annotated[int | None, Option(help="The most regions in a group.")] = None,
    top_k: Annotated[int | None, Option(help="Keep only this many groups.")] = None,
    surrogates: Annotated[int, Option(min=0, help="Test groups against this many.")] = 0,
    min_length: Annotated[
        str | None, _amount("Also write correlated intervals of at least this length.")
    ] = None,
    features: Annotated[
        list[str] | None,
        Option(help="Also a row per scan: pairs, groups, intervals, static, tangent; repeatable."),
    ] = None,
    seed: Seed = 0,
    participants: Annotated[Path | None, _reading("Table with a row per person.")] = None,
    id_column: Annotated[str | None, _reading("Its column of ids.")] = None,
    orientation: Annotated[
        Literal["time-by-regions", "regions-by-time"] | None, _reading("Of tables without names.")
    ] = None,
    variable: Annotated[str | None, _reading("The variable of .mat files.")] = None,
    detrend: Annotated[
        bool | None, _reading("Remove a line from each region.", "--detrend")
    ] = None,
    displacement: Annotated[list[str] | None, _reading("Files of framewise displacement.")] = None,
    tr: Annotated[
        str | None,
        _amount("Seconds per volume, or their column in --participants.", rich_help_panel=_PANEL),
    ] = None,
) -> None:
    """Find groups of regions that are correlated for a while."""


def _library_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, in the forms that the library takes."""
    arguments = {name: value for name, value in options.items() if value not in (None, [], ())}
    # A shell expands "--events *.tsv" into one events file and further positional arguments.
    for name, ending in {"events": "events.tsv", "confounds": r"confounds_\w+.tsv"}.items():
        if name in arguments and "images" in arguments:
            strays = [path for path in arguments["images"] if re.search(ending + "$", path)]
            arguments[name] = [*arguments[name], *strays]
            arguments["images"] = [path for path in arguments["images"] if path not in strays]
    if len(arguments.get("events", ())) == 1:
        arguments["events"] = arguments["events"][0]
    for name in ("confounds", "variances"):
        if arguments.get(name) == ["none"]:
            arguments[name] = None
    if "select" in arguments:
        arguments["select"] = {}
        for choice in options["select"]:
            key, equals, value = choice.partition("=")
            if not equals:
                raise ValueError(f"--select takes KEY=VALUE, such as task=rest, not {choice!r}.")
            arguments["select"].setdefault(key, []).append(value or None)
    return arguments


def _in_options(message: Any, context: typer.Context) -> str:
    """Rewrite the library's advice, such as ``tr=``, as this command's options."""
    flags = {one.name: one.opts[0] for one in context.command.params if one.opts[0][0] == "-"}

    def option(match: re.Match[str]) -> str:
        if (flag := flags.get(_RENAMED.get(match[1], match[1]))) is None:
            return match[0]
        value = "" if match[2] == "True" else (match[2] or "").strip("'").replace("None", "none")
        return f"{flag} {repr(value) if ' ' in value else value}".rstrip()

    message = re.sub(r"select=\{'(\w+)': \[?'([^']*)'\]?\}", r"--select \1=\2", str(message))
    return re.sub(r"(?<![\w/-])(\w+)=('[^']*'|True|None|\d+(?:\.\d+)?)?", option, message)


@contextmanager
def _reporting(context: typer.Context) -> Iterator[None]:
    """Print progress, warnings and bad input on standard error, with no traceback."""

    def warn(message: Any, *_: Any, **__: Any) -> None:
        log.warning("Warning: %s", _in_options(message, context))

    log, handler = logging.getLogger("bayes_fmri"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn
            yield
    except (ValueError, OSError, MemoryError) as error:
        typer.echo(f"Error: {_in_options(error, context)}", err=True)
        raise typer.Exit(1) from None
    finally:
        log.removeHandler(handler)
