"""What `cula export` asks of its child process."""

from pathlib import Path

from cula_core.binary.failure import describe
from cula_core.errors import CompileError, CulaError, UnsupportedError
from cula_core.jobs.compare.measurement import Job


def export(job: Job, directory: Path, name: str) -> dict[str, str]:
    """Export the function that a target returns, and give the name of each kind of file."""
    from cula_core.dispatch.scope import use
    from cula_core.jobs.export import files
    from cula_core.jobs.subject.capture import returned_by
    from cula_core.jobs.subject.load import find

    subject = find(job.target, job.words, job.arch)
    try:
        with use(job.policy), returned_by(subject) as returned:
            if returned is None:
                raise UnsupportedError(
                    f"Cannot export {subject.name}: it compiles for itself. A header needs the function and its "
                    "arguments, so return (jit_function, *compile_arguments)."
                )
            written = files.export(
                *returned, directory=directory, name=name, arch=subject.arch, options=job.options
            )
    except CulaError:
        raise
    except (Exception, SystemExit) as error:
        raise CompileError(f"Compiling {subject.name} failed: {describe(error)}") from error
    return {kind: path.name for kind, path in written._asdict().items()}
