"""`load_probe`: from a directory, or from the result of `train_probe`, to a `Probe`."""

from os import PathLike
from pathlib import Path

from microtome.core.errors import InputError
from microtome.probes.probe import Probe
from microtome.probes.storage import INDEX_NAME, TENSORS_NAME, read_probe_record

type ProbeLike = Probe | str | Path


def load_probe(directory: ProbeLike) -> Probe:
    """Load a saved probe.

    Parameters
    ----------
    directory
        The output directory of `microtome probe` or of `Probe.save`, or one of the probe's files in it. A `Probe`, or
        the result of `train_probe`, is accepted too.

    Returns
    -------
    Probe
        The probe, in float32 on the CPU.

    Raises
    ------
    InputError
        If the files are missing or damaged, come from a newer microtome, or contain NaN or infinity.

    Examples
    --------
    >>> rows = [{"text": f"It was {month} {day}", "label": month} for month in ("May", "June") for day in range(1, 31)]
    >>> microtome.train_probe(model, rows).save("month-probe")
    >>> probe = microtome.load_probe("month-probe")
    >>> reply = model.generate_trace("It was", max_tokens=5)
    >>> table = probe.score_tokens(model, reply).table()
    """
    # The result's class is not imported, because it depends on this module.
    if isinstance(probe := getattr(directory, "probe", directory), Probe):
        return probe
    if not isinstance(directory, str | PathLike):
        raise InputError(
            "The probe must be a `Probe`, a directory or the result of `train_probe`; got an object of type "
            f"{type(directory).__name__}."
        )
    path = Path(directory).expanduser()
    if path.name in (INDEX_NAME, TENSORS_NAME) and not path.is_dir():
        path = path.parent
    record = read_probe_record(path)
    try:
        return Probe.from_record(record)
    except ValueError as error:
        raise InputError(f"{path} is not a readable probe: {error}") from error
