import pytest

from fitcheck import BadInputError
from fitcheck.flags.command_line import CommandLine


@pytest.fixture
def parse():
    return lambda text: CommandLine.parse(text.split())


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a.gguf -c 64k", "-m a.gguf -c 65536"),
        ("./build/bin/llama-server -m a.gguf \\ -c 1.5k", "-m a.gguf -c 1536"),
        ("--ctx_size=8k", "--ctx-size 8192"),
        ("-fitt 1G,512", "-fitt 1024,512"),
        ("-fitt 1 GiB a.gguf", "-fitt 1024 -m a.gguf"),
        ("--cache-ram 4G --moe-cache-mib 1.5 GiB", "--cache-ram 4096 --moe-cache-mib 1536"),
        ("-cram 512M --models-memory-margin 1,024MiB", "-cram 512 --models-memory-margin 1024"),
        ("-cram 16,384 --timeout 600s", "-cram 16384 --timeout 600"),
        ("-cram -1 --timeout 10m", "-cram -1 --timeout 10m"),
        ("-fitt -400", "-fitt -400"),
        ("-c 61,440", "-c 61440"),
        ("-ngl all", "-ngl all"),
        ("-fitt 1,024", "-fitt 1024"),
        ("-fitt 2,048MiB,1,024", "-fitt 2048,1024"),
        ("-fitt 512,256", "-fitt 512,256"),
        ("-fitt 1MiB,536", "-fitt 1/536"),
        ("--no_mmap", "--load-mode none"),
        ("--draft 8 --draft-min 2", "--spec-draft-n-max 8 --spec-draft-n-min 2"),
        ("--draft-max 9 --spec-type ngram-mod", "--spec-ngram-mod-n-max 9 --spec-type ngram-mod"),
        ("--lora-scaled a.gguf 0.5 b.gguf", "--lora-scaled a.gguf:0.5 -m b.gguf"),
        ("-n 32k --alias --mlock", "-n 32768 --alias --mlock"),
    ],
)
def test_words_as_typed(parse, typed, meant):
    assert parse(typed).words == meant.split()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("--ctx-sise 4", "did you mean --ctx-size"),
        ("--FLASH-ATTN on", "did you mean --flash-attn"),
        ("-c", "needs a value"),
        ("-c 1.5", "not a whole number"),
        ("-c -4", "negative"),
        ("-c 9999999999", "past the limit"),
        ("--cache-ram 8k", "ambiguous"),
        ("--cache-ram 4Gigs", "not a size"),
        ("--version", "loads no model"),
        ("-fitt 1parsec", "not a size"),
        ("a.gguf b.gguf", "second model"),
        *((f"-fitt {margin}", "ambiguous") for margin in ("1,536", "1,536MiB", "1,5G", "1.024")),
    ],
)
def test_bad_words(parse, typed, cause):
    with pytest.raises(BadInputError, match=cause):
        parse(typed)


def test_a_flag_replaces_its_other_spellings(parse):
    assert parse("--ctx-size 1 -np 2").with_("-c", "3").words == ["-np", "2", "-c", "3"]


@pytest.mark.parametrize(
    ("text", "speculates"),
    [
        *((flags, True) for flags in ("-hfd a/b", "--spec-default", "--model-draft a.gguf")),
        ("--spec-type none --spec-type ngram-mod", True),
        ("--spec-type none", False),
        ("--alias -md", False),
    ],
)
def test_every_way_to_switch_speculation_on_counts(text, speculates):
    assert CommandLine.parse(text.split()).speculates == speculates
