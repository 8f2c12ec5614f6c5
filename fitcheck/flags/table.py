"""All that fitcheck knows of llama-server's flags.

Spellings, values, negations and variables come from llama.cpp's own parser, so the groups here
name each option by just one of its spellings.
"""

from collections.abc import Iterable
from functools import cache

from fitcheck.base.units import GIB
from fitcheck.engine.cards import Card
from fitcheck.engine.client import Engine
from fitcheck.engine.results import Option

MODEL_FLAGS = ("-m", "-hf", "-hff", "-mu")
MODEL_SOURCE_FLAGS = ("-m", "-hf", "-mu")  # each is enough to name a model
FETCHING_FLAGS = ("-hf", "-mu", "-mmu", "-hfd")
OVERRIDE_FLAGS = ("-ot", "-cmoe", "-ncmoe", "-ncffn")
PLACEMENT_FLAGS = ("-ngl", "-ts", *OVERRIDE_FLAGS, "-fit")  # each keeps --fit from placing
SPECULATION_FLAGS = ("--spec-type", "--spec-default", "-md", "-hfd")
DEVICE_FLAGS = ("-ot", "-otd", "-dev", "-devd", "-mmdev")  # their values name cards
PATCHED_FLAGS = ("--fit-order", "--kv-lend")  # only a patched build takes them
PATCHED_ONLY_FLAGS = (*PATCHED_FLAGS, "--mmproj-ram")  # the last changes what a placement takes
# The variables of these become flags, so that a correction can change them.
MEMORY_FLAGS = (
    *("-c", "-np", "-b", "-ub", "-t", "-ctk", "-ctv", "-fa", "-kvo", "--swa-full"),
    *(*PLACEMENT_FLAGS, "-fitt", "-dev", "-sm", "-mg", "--mmproj", "-md", "--spec-type"),
    *("--cache-ram", "--ctx-checkpoints"),
)
# With several models, these go to the router and not to any one model.
ADDRESS_FLAGS = (
    *("--host", "--port", "--api-key", "--api-key-file"),
    *("--ssl-key-file", "--ssl-cert-file", "--connect", "--connect-code"),
)
# They would lock us out of our own server, let others in, hide its log, or touch the user's files
# and tools.
SERVING_FLAGS = (
    *(*ADDRESS_FLAGS, "--api-prefix", "--ui-mcp-proxy"),
    *("--log-jsonl", "--log-file", "--log-disable", "--log-prompts-dir"),
    *("--agent", "--tools", "--tools-runtime", "--mcp-servers-config", "--mcp-servers-json"),
)
LOCAL_FILE_FLAGS = ("--api-key-file", "--chat-template-file", "--slot-save-path")
LOADED_FILE_FLAGS = ("-m", "-md", "--mmproj", "--lora", "--control-vector")
SCALED_FLAGS = ("--lora-scaled", "--control-vector-scaled")  # each takes FILE:SCALE
SECRET_FLAGS = ("--api-key", "-hft", "--connect-code", "--mcp-servers-json")
ROUTER_FLAGS = (
    *("--models-dir", "--models-preset", "--models-max", "--models-memory-margin"),
    "--models-autoload",
)
TEXT_FLAGS = ("--alias", "--tags", "-r", "--dry-sequence-breaker", "--reasoning-budget-message")
FREE_TEXT_FLAGS = (
    *(*TEXT_FLAGS, "--chat-template", "--chat-template-kwargs", "--grammar", "--json-schema"),
    *("--ui-config", "--mcp-servers-json"),
)
# These cannot change memory, so no test load sees them. llama.cpp's parser would open their files.
INERT_FLAGS = (
    *(*SERVING_FLAGS, *LOCAL_FILE_FLAGS, *SECRET_FLAGS, *ROUTER_FLAGS, *TEXT_FLAGS),
    *("--path", "--media-path", "--video-ffmpeg-dir", "--ui-config", "--ui-config-file"),
    *("--cors-origins", "--cors-methods", "--cors-headers", "--timeout", "--threads-http"),
    *("--sse-ping-interval", "--sleep-idle-seconds", "--cache-reuse", "-sps", "-lcs", "-lcd"),
    *("--log-colors", "-lv", "--chat-template", "--chat-template-kwargs", "--reasoning"),
    *("--reasoning-format", "--reasoning-effort", "--reasoning-budget", "-n", "--keep"),
    *("--grammar", "--grammar-file", "--json-schema", "--json-schema-file", "--logit-bias"),
    *("--samplers", "--sampler-seq", "--seed", "--temp", "--top-k", "--top-p", "--min-p"),
    *("--top-nsigma", "--typical", "--xtc-probability", "--xtc-threshold", "--repeat-last-n"),
    *("--repeat-penalty", "--presence-penalty", "--frequency-penalty", "--dry-multiplier"),
    *("--dry-base", "--dry-allowed-length", "--dry-penalty-last-n", "--adaptive-target"),
    *("--adaptive-decay", "--dynatemp-range", "--dynatemp-exp", "--mirostat", "--mirostat-lr"),
    *("--mirostat-ent", "--embd-normalize", "-tb", "-td", "-tbd", "--prio", "--prio-batch"),
    *("-C", "-Cr", "-Cb", "-Crb", "--cpu-strict", "--cpu-strict-batch", "--poll", "--poll-batch"),
)
LOG_FLAGS = ("--log-prefix", "--log-timestamps")  # they would hide the cause in the engine's log
MIB_FLAGS = ("-fitt", "--cache-ram", "--moe-cache-mib", "--models-memory-margin")
SECONDS_FLAGS = ("--timeout", "--sse-ping-interval", "--sleep-idle-seconds")
# These take numbers, though llama.cpp's table says only that they take text.
WHOLE_FLAGS = ("--seed", "--poll", "--cpu-strict", "--control-vector-layer-range")
FRACTION_FLAGS = (
    *("--temp", "--top-p", "--min-p", "--top-nsigma", "--typical", "--xtc-probability"),
    *("--xtc-threshold", "--repeat-penalty", "--presence-penalty", "--frequency-penalty"),
    *("--dry-multiplier", "--dry-base", "--adaptive-target", "--adaptive-decay"),
    *("--dynatemp-range", "--dynatemp-exp", "--mirostat-lr", "--mirostat-ent", "-sps"),
    *("--rope-scale", "--rope-freq-base", "--rope-freq-scale", "--yarn-ext-factor"),
    *("--yarn-attn-factor", "--yarn-beta-slow", "--yarn-beta-fast", "--video-fps"),
    *("--moe-cache-cpu-share", "--draft-p-split", "--draft-p-min", "-ts", "--override-kv"),
)
# Given twice, these add up. Of others, the last counts.
ADDING_FLAGS = (
    "--lora",
    "--lora-scaled",
    "--control-vector",
    "--override-kv",
    "--spec-type",
    "-otd",
)
# Text may hold a secret or name a file to write, so of flags that take some, trials get only these.
TRIAL_TEXT_FLAGS = (
    *("-hf", "-hff", "--shard", "-md", "-hfd", "--mmproj", "--override-kv"),
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled"),
    *("--control-vector-layer-range", "--pooling"),
    *("-ngl", "-ot", "-ts", "-sm", "-dev", "-mmdev", "--rpc", "-fit", "-fitt", *PATCHED_FLAGS),
    *("-ctk", "-ctv", "-fa", "--load-mode", "--lazy-mode", "--numa", "--moe-cache-cpu-share"),
    *("--cpu-mask", "--cpu-range", "--cpu-strict", "--poll"),
    *("--cpu-mask-batch", "--cpu-range-batch"),
    *("--rope-scaling", "--rope-scale", "--rope-freq-base", "--rope-freq-scale"),
    *("--yarn-ext-factor", "--yarn-attn-factor", "--yarn-beta-slow", "--yarn-beta-fast"),
    *("--samplers", "--sampling-seq", "--dry-multiplier"),
    *("--repeat-penalty", "--presence-penalty", "--frequency-penalty"),
    *("--spec-type", "-ngld", "-otd", "-devd", "-ctkd", "-ctvd", "--lookup-cache-static"),
    *("--cpu-mask-draft", "--cpu-range-draft", "--cpu-mask-batch-draft"),
    *("--draft-p-split", "--draft-p-min", "--spec-draft-sampling"),
    *("--spec-synth-len", "--spec-synth-rates"),
)
# A config file's values for these are added to the command line's.
CONFIG_ADDING_FLAGS = (*ADDING_FLAGS, *OVERRIDE_FLAGS, "--control-vector-scaled", "--rpc")
# A build that lacks one of these would load something else than was planned, or let others in.
NEEDED_FLAGS = (
    *(*MEMORY_FLAGS, *MODEL_FLAGS, *SPECULATION_FLAGS, *ADDRESS_FLAGS),
    *("--kv-lend", "--kv-unified-per-slot", "--moe-cache-mib", "--op-offload", "--rpc"),
    *("-mmdev", "--mmproj-offload", "--mmproj-ram"),
    *("--image-max-tokens", "--mtmd-batch-max-tokens"),
    *("-ctkd", "-ctvd", "-otd", "-cmoed", "-ncmoed", "-devd", "--spec-draft-n-ubatch"),
    *("--lora", "--lora-scaled", "--control-vector-scaled", "--ple", "-dr"),
    *("--cors-origins", "--models-preset"),
)
PATH_FLAGS = (
    *("-m", "-md", "--mmproj", "--lora", "--control-vector", "--grammar-file", "-jf", "--path"),
    *("--chat-template-file", "--slot-save-path", "--log-file", "--api-key-file"),
    *("--ssl-key-file", "--ssl-cert-file"),
)
# The parser answers these by printing and exiting.
PRINTING_FLAGS = ("--help", "--version", "--cache-list", "--list-devices", "--completion-bash")

WITH_LENDING = ("--kv-lend", "on")
WITH_MTP = ("--spec-type", "draft-mtp")
ON, OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
DEFAULT_BATCH, DEFAULT_UBATCH = 2048, 512
SMALLEST_CONTEXT = 4096  # that --fit cuts a context to
MAX_THREADS = 512
ALL_LAYERS = "999"  # for -ngl, in the one spelling that every program and version reads

# Every older guide has these flags. --load-mode has replaced them.
RETIRED_LOAD_MODES = {
    ("--mmap",): "mmap",
    ("--no-mmap",): "none",
    ("--mlock",): "mmap+mlock",
    ("--mlock", "--no-mmap"): "mlock",
    ("--direct-io",): "dio",
}
RETIRED_SWITCHES = {  # each with its opposite
    **{"--mmap": "--no-mmap", "--no-mmap": "--mmap", "--mlock": None},
    **{"--direct-io": "--no-direct-io", "--no-direct-io": "--direct-io"},
    **{"-dio": "--no-direct-io", "-ndio": "--direct-io"},
}
RETIRED_OPTIONS = ("-dt", "--defrag-thold")  # each took a value, and nothing replaces it

BACKENDS = ("CUDA", "ROCm", "Vulkan", "SYCL", "MTL", "MUSA", "CANN")  # a card is CUDA0, CUDA1, ...
LENDING_BACKENDS = ("CUDA", "ROCm", "Vulkan", "SIM")


@cache
def server_options() -> dict[str, Option]:
    """llama-server's options in its own order, under each of their spellings."""
    with Engine([Card(GIB)]) as engine:
        return {flag: option for option in engine.server_options() for flag in option.flags}


def spellings_of(flags: Iterable[str]) -> set[str]:
    return {spelling for flag in flags for spelling in server_options()[flag].flags}


def variables_of(flags: Iterable[str]) -> set[str]:
    return {name for flag in flags for name in server_options()[flag].variables}
