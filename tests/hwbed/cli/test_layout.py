import pandas as pd
import pytest
from hypothesis import given, strategies as st
from rich.cells import cell_len

from hwbed.cli.layout import labelled_lines, wrap
from hwbed.cli.terminal import table_lines

WORDS = st.sampled_from(["a", "1,234,567", "-0.125", "rtx-pro-6000", "모델입니다", "é̃x", "[bold]", "22.40"])
TEXTS = st.lists(WORDS, min_size=1, max_size=6).map(" ".join)


def lines_of(frame, width, swept=()):
    return [line for line, _ in table_lines(frame, swept, width)]


@given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=14), st.sampled_from([40, 72, 100]))
def test_a_table_fits_and_keeps_every_word_whole(columns, width):
    frame = pd.DataFrame({f"{name} N{at}": cells for at, (name, *cells) in enumerate(columns)})
    lines = lines_of(frame, width)
    assert max(map(cell_len, lines)) <= width
    printed = " ".join(line for line in lines if "─" not in line).split()
    given_words = " ".join([*frame.columns, *frame.to_numpy().ravel()]).split()
    assert set(printed) - {"Row", "1", "2"} == set(given_words)
    assert all(printed.count(word) >= given_words.count(word) for word in set(given_words))


def test_each_block_of_a_wide_table_names_its_rows():
    frame = pd.DataFrame(
        {"engine.max_num_seqs": [8, 16]} | {f"p{n}_ttft_ms": [1234.5, n] for n in range(50, 70)}
    )
    blocks = "\n".join(lines_of(frame, 100, ["engine.max_num_seqs"])).strip("\n").split("\n\n")
    assert len(blocks) == 2
    for block in blocks:
        assert "engine.max_num_seqs" in block and "(ms)" in block
        assert [line.split()[0] for line in block.splitlines()[-2:]] == ["8", "16"]


def test_wide_characters_line_up_and_japanese_wraps_without_spaces():
    frame = pd.DataFrame({"name": ["推論サーバー", "plain"], "rate": [1.5, 1200.0]})
    assert len({cell_len(line) for line in lines_of(frame, 100)[1:]}) == 1
    assert wrap("これは、qwen3-8bの長い名前です。", 10) == ["これは、", "qwen3-8bの", "長い名前で", "す。"]


def test_a_word_longer_than_the_screen_stays_whole():
    path = "/models/" + "x" * 120
    assert path in " ".join(lines_of(pd.DataFrame({"model": [path, "b"], "rate": [1, 2]}), 100)).split()


def test_a_long_label_has_its_text_under_it():
    lines = labelled_lines([("Rent", "8 GPUs"), ("Chance of meeting the targets", "93%")], 32)
    assert ["".join(line) for line in lines] == ["Rent  8 GPUs", "Chance of meeting the targets", "      93%"]


@pytest.mark.parametrize("width", [100, 60])
def test_list_and_show_fit_the_screen(cli, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    listed = cli("list").out
    assert max(map(cell_len, (listed + cli("show", "compare").out).splitlines())) <= width
    scenarios = listed.partition("Studies")[0].splitlines()[1:]
    ends = [line for line, after in zip(scenarios, [*scenarios[1:], "  x"], strict=True) if after[2] != " "]
    assert all(line.endswith((".", "?")) for line in ends)
