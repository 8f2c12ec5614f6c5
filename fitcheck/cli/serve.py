from pathlib import Path
from typing import Annotated

import typer

from fitcheck.base.errors import BadInputError
from fitcheck.cli.machine import with_machine
from fitcheck.cli.options import LLAMA_FLAGS, Depth, Words, say
from fitcheck.commands.serve.startup import Startup
from fitcheck.fit.rig import Machine
from fitcheck.programs.handover import become, let_go

PARSING = LLAMA_FLAGS

FromOne = Annotated[
    Path | None,
    typer.Option(
        "--from",
        metavar="FILE",
        help="Serve the model of a launcher's file, or the one that MODEL names there. "
        "Flags given here replace the file's.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the command, and do not run it.")]


@with_machine({"cap": "fitcheck does not stay to hold the card; a larger -fitt leaves more free"})
def command(
    stated: Machine,
    words: Words = None,
    depth: Depth = None,
    launcher: FromOne = None,
    dry_run: DryRun = False,
    quant: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start the patched llama-server, with the changes that make it faster and lose nothing.

    Your own flags stay as they are, and so do the margin and the number of slots. If planning
    fails, the model is served as given. From then on, signals, logs and the exit code are the
    server's.

    \b
    Examples:
      fitcheck serve model.gguf -c 60k
      fitcheck serve -hf ggml-org/gpt-oss-20b-GGUF -c 32k --port 8081
      fitcheck serve model.gguf -c 60k --dry-run
    """
    if quant is not None:
        raise BadInputError("--quant does not apply: only a file in that quant can be served")
    startup, typed, launch = Startup(stated, say), words or [], None
    try:
        if launcher is not None:
            from fitcheck.api import Query  # slow to import, and most starts do without

            query = Query.read(typed, launcher, stated)
            typed, launch = list(query.replacing), query.only_launch
        startup.prepare(typed, launch, depth)
    finally:
        let_go()
    if dry_run:
        print(startup.as_text())
    else:
        become(startup.program, startup.words, startup.all_variables)
