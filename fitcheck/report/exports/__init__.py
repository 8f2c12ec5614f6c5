"""Writes a plan as a command or a config file for the program that will run it."""

import shlex
from collections.abc import Callable

from fitcheck.report.exports.bench import llama_bench
from fitcheck.report.exports.export import Export, Source
from fitcheck.report.exports.koboldcpp import koboldcpp
from fitcheck.report.exports.preset import preset

__all__ = ["EXPORTS", "Export", "Source"]


def llama_server(source: Source) -> Export:
    return Export(shlex.join([source.program("llama-server"), *source.line.words]))


EXPORTS: dict[str, Callable[[Source], Export]] = {
    "llama-server": llama_server,
    "llama-bench": llama_bench,
    "preset": preset,
    "koboldcpp": koboldcpp,
}
