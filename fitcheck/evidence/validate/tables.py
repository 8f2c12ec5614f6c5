"""Tables of measured speeds, one a machine: published ones, or fitcheck's own results."""

import json
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from fitcheck.base.errors import BadInputError
from fitcheck.base.files import read_text
from fitcheck.fit.gpus import Gpu, Positive, gpu_names, gpu_of_bandwidth, match_gpu
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import MAX_THREADS
from fitcheck.speed.hardware import SERVER_CORE_SPEED, Hardware, known_hardware
from fitcheck.speed.parts import stated_gb_s, stated_pcie_gb_s, stated_ram_gb_s
from fitcheck.timing import results as measured

PUBLISHED = Path(__file__).with_name("published_speed.json")
MAX_FILE_BYTES = 16 * 2**20

_HEADER = "header="  # in the request that results were saved with

_SERVER_CPU = r"epyc|xeon|threadripper|vcpu"
_SERVER_CHANNELS = 8
_SERVER_THREADS = 32
# A virtual machine gets a share of a server's RAM. Unsloth's offload_cost_model.py gives 27, 67 and
# 149 GB/s at 4, 16 and 64 threads.
_WHOLE_SERVER_THREADS, _SHARE_POWER = 64, 0.6
# The RAM that a table does not state, by what its CPU takes. Others get the typical desktop's.
_USUAL_RAM = {
    _SERVER_CPU: "DDR4-3200",
    r"ryzen\s*\d?\s*[1-5]\d{3}|i[3579][- ](\d{4}|1[01]\d{3})(?!\d)": "DDR4-3200",
    r"i[3579][- ]12\d{3}": "64 GB/s",  # midway between its DDR4-3200 and its DDR5-4800
}


class Row(Struct, frozen=True):
    model: str
    tg: Positive
    args: str | list[str] = ""
    depth: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    pp: Positive | None = None
    quant: str | None = None
    calibrate: bool = False
    name: str | None = None  # shown in place of the flags
    counts_rounds: bool = False  # `tg` is of MTP's rounds, whatever each of them gave
    header: str | None = None  # the digest of the file's header, where results recorded one
    patched: bool | None = None  # the build has our kernel and pinning; by default, if it lends
    kernel_off: bool = False  # it ran with GGML_CPU_NO_FEW=1


class Table(Struct, frozen=True):
    """People describe a machine freely, so a part that cannot be read is assumed, and shown so."""

    rows: Annotated[list[Row], Meta(min_length=1)]
    id: str = ""
    source: str | None = None
    label: str = "published"
    gpu: str = ""
    cpu: str = ""
    threads: str = ""
    ram: str = ""
    pcie: str = ""
    vram: str = ""  # free memory, which matters only to rows that leave the placement to --fit

    @property
    def is_host_share(self) -> bool:
        return self.label == measured.HOST_SHARE

    def hardware(self) -> Hardware:
        cpu = self.cpu.lower()
        is_server = bool(re.search(_SERVER_CPU, cpu))
        channels = _SERVER_CHANNELS if is_server else 2
        ram_gb_s = stated_ram_gb_s(self.ram, channels)
        threads = self._threads()
        hardware = known_hardware(self._gpus(), ram_gb_s, threads, stated_pcie_gb_s(self.pcie))
        usual_ram = next((ram for cpus, ram in _USUAL_RAM.items() if re.search(cpus, cpu)), "")
        usual_gb_s = stated_ram_gb_s(usual_ram, channels) or hardware.ram_gb_s
        if is_server and threads:
            usual_gb_s = round(
                usual_gb_s * min(1, threads / _WHOLE_SERVER_THREADS) ** _SHARE_POWER, 1
            )
        return structs.replace(
            hardware,
            ram_gb_s=ram_gb_s or usual_gb_s,
            threads=threads or (_SERVER_THREADS if is_server else hardware.threads),
            core_speed=SERVER_CORE_SPEED if is_server else 1.0,
        )

    def _gpus(self) -> tuple[Gpu, ...]:
        known = tuple(filter(None, map(match_gpu, gpu_names(self.gpu))))
        gb_s = stated_gb_s(self.gpu)
        return known or ((gpu_of_bandwidth(gb_s),) if gb_s else ())

    def _threads(self) -> int | None:
        count = re.match(r"\s*([1-9]\d{0,3})\b", self.threads) or re.search(
            r"\b([1-9]\d{0,2})[- ]?(core|vcpu)", self.cpu.lower()
        )
        return min(int(count[1]), MAX_THREADS) if count else None


def read_tables(paths: Sequence[Path], models: Sequence[Path] = ()) -> list[Table]:
    """Read files of tables, files of results, and folders of either.

    Results hold only the name of a user's model. It is one of `models`, or lies in one of them,
    beside the results or in the working folder.
    """
    tables: list[Table] = []
    results = []
    for path in dict.fromkeys(measured.find_results(paths)):
        content = _read_json(path)
        if isinstance(content, dict) and "arms" in content:
            results.append(_with_model_found(path, measured.load(path), models))
        else:
            tables += _published(path, content if isinstance(content, list) else [content])
    tables += _tables_of_results(results)
    if not tables:
        raise BadInputError(f"{paths[0]}: it holds no speeds to score")
    return list(_with_distinct_ids(tables))


def _read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadInputError(f"{path}: past the limit of 16 MiB for a table of speeds")
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path}: not a JSON file of speeds: {error}") from error


def _published(path: Path, content: list[Any]) -> Iterator[Table]:
    try:
        tables = msgspec.convert(list(map(_tidied, content)), list[Table], strict=False)
    except msgspec.ValidationError as error:
        raise BadInputError(f"{path}: not a table of speeds: {error}") from error
    for table in tables:
        rows = [_with_model_beside(path, row) for row in table.rows]
        yield structs.replace(table, id=table.id or path.stem, rows=rows)


def _tidied(table: Any) -> Any:
    """Null and "" mean that a field is not stated, and the description of a machine is text."""
    if not (isinstance(table, dict) and isinstance(table.get("rows"), list)):
        return table
    description = {key: str(value) for key, value in _stated(table).items() if key != "rows"}
    return description | {"rows": list(map(_stated, table["rows"]))}


def _stated(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {key: value for key, value in fields.items() if value not in (None, "")}


def _with_model_beside(path: Path, row: Row) -> Row:
    beside = path.parent / row.model
    is_beside = os.path.isfile(beside)  # noqa: PTH113 - pathlib raises on a name too long
    return structs.replace(row, model=str(beside)) if is_beside else row


def _with_model_found(
    path: Path, results: measured.Results, models: Sequence[Path]
) -> measured.Results:
    if results.weights != "real" or not any(arm.samples for arm in results.arms):
        return results
    places = [*(model.expanduser() for model in models), path.parent, Path()]
    named = [place for place in places if place.name == results.model]
    inside = [place / results.model for place in places]
    # A file under another name may be the same model, and its header will tell.
    if file := next(filter(os.path.isfile, [*named, *inside, *places]), None):
        return structs.replace(results, model=str(file))
    raise BadInputError(
        f"{path}: these results are of {results.model}, which is not beside them; "
        "pass --model with that file or its folder"
    )


def _with_distinct_ids(tables: Sequence[Table]) -> Iterator[Table]:
    seen: Counter[str] = Counter()
    for table in tables:
        seen[table.id] += 1
        is_first = seen[table.id] == 1
        yield table if is_first else structs.replace(table, id=f"{table.id} ({seen[table.id]})")


def _tables_of_results(all_results: Sequence[measured.Results]) -> Iterator[Table]:
    """One table a machine. Its first model calibrates, and the other models are scored."""
    by_machine: dict[tuple[str, int, str, str], list[Row]] = defaultdict(list)
    for results in all_results:
        machine = results.machine
        by_machine[machine.cpu, machine.threads, machine.gpu, results.label] += _rows(results)
    for (cpu, threads, gpu, label), rows in by_machine.items():
        if not rows:
            continue
        chosen = [row for row in rows if row.model == rows[0].model]
        if chosen == rows:  # with one model, both ends of its first arm have to do
            first_arm = [row for row in rows if row.args == rows[0].args]
            chosen = [first_arm[0], first_arm[-1]]
        rows = [structs.replace(row, calibrate=row in chosen) for row in rows]
        yield Table(rows, f"{gpu}, {cpu}", label=label, gpu=gpu, cpu=cpu, threads=str(threads))


def _rows(results: measured.Results) -> Iterator[Row]:
    digests = (word for word in results.request if word.startswith(_HEADER))
    header = next(digests, "").removeprefix(_HEADER) or None
    for arm in results.arms:
        is_mtp = CommandLine.parse(arm.args).speculation_types == {"draft-mtp"}
        for depth in arm.depths:
            samples = arm.samples_at(depth)
            has_drafts = any(sample.drafted for sample in samples)
            if samples and (is_mtp or not has_drafts):
                round_ms = statistics.median(sample.round_ms for sample in samples)
                prefill_ms = statistics.median(sample.prefill_token_ms for sample in samples)
                # On the idle card, prefill runs on the card and so takes no time.
                has_prefill = results.label == "measured" and prefill_ms > 0
                pp = 1000 / prefill_ms if has_prefill else None
                if round_ms > 0:
                    yield Row(
                        results.model,
                        1000 / round_ms,
                        arm.args,
                        depth,
                        pp,
                        name=arm.name,
                        counts_rounds=is_mtp,
                        header=header,
                        patched=results.machine.has_few_kernel,
                        kernel_off=arm.kernel_off,
                    )
