import gzip
import json
from decimal import Decimal

import pandas as pd
import pytest
import tiny_models
import torch

from hwbed import InputError
from hwbed.methods.shared.language.answers import final_number
from hwbed.methods.shared.language.decoding import Decoder, Tree
from hwbed.methods.shared.language.records import Record, Records, read_records
from hwbed.methods.shared.language.settings import LanguageWorkload

TURNS = [{"role": r, "content": c} for r, c in [("system", "S"), ("user", "Q?"), ("assistant", "A")]]


def written(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.jsonl", '{"prompt": "Q?", "completion": 7}\n', [Record("line 1", "", "Q?", "7")]),
        (
            "a.json",
            '[{"instruction": "Q?", "input": "c", "output": "A"}]',
            [Record("line 1", "c", "Q?", "A")],
        ),
        ("a.csv", 'ID;Question;Answer\nx;"Q;\n?";A\n', [Record("x", "", "Q;\n?", "A")]),
        ("a.csv", "text\n# Title\n", [Record("line 2", "# Title")]),
        ("a.csv", "prompt\nQ?\n", [Record("line 2", "", "Q?")]),
        ("a.jsonl", '{"id": 3, "text": "T"}', [Record("3", "T")]),
        ("a.jsonl", json.dumps({"messages": TURNS}), [Record("line 1", "S", "Q?", "A")]),
        (
            "a.jsonl",
            '{"context": "c", "question": "Q", "answers": {"text": ["A"]}}',
            [Record("line 1", "c", "Q", "A")],
        ),
        ("a.txt", "\none\ntwo\n \n\nthree", [Record("line 2", "one\ntwo"), Record("line 6", "three")]),
    ],
)
def test_the_usual_forms(tmp_path, name, text, expected):
    assert read_records(written(tmp_path, name, text)) == expected


def test_a_folder_gives_a_record_for_each_text_file(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/b.md.gz").write_bytes(gzip.compress(b"two"))
    written(tmp_path, "a.txt", "one\n\nmore")
    assert read_records(tmp_path) == [Record("a.txt", "one\n\nmore"), Record("inner/b.md.gz", "two")]


def test_real_files_read_as_pandas_and_json_do(data):
    rows = pd.read_json(data / "gsm8k/test.jsonl", lines=True)
    records = read_records(data / "gsm8k/test.jsonl")
    assert [record.answer for record in records] == list(rows["answer"].str.strip())
    records = read_records(data / "xquad-en/xquad.en.json")
    assert (len(records), len({record.text for record in records})) == (1190, 240)
    assert all(record.answer in record.text for record in records)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", " \n", "the file is empty"),
        ("a.csv", "question,answer\nQ,A\nQ,\n", "line 3: answer is empty"),
        ("a.jsonl", '{"question": "Q", "answer": NaN}', "line 1: answer is empty"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "completion": "A"}', "line 1: prompt must be text"),
        ("a.jsonl", json.dumps({"messages": TURNS[:1]}), "line 1: `messages` must be"),
        ("a.csv", "a,b\n1,2\n", "no known columns"),
        ("a.json", json.dumps({"data": [{"paragraphs": [{"qas": [{}]}]}]}), "SQuAD's layout"),
        ("a.json", '{"data": []}', "no questions"),
    ],
)
def test_bad_files(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_records(written(tmp_path, name, text))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 1,200.50 or 9", "1200.5"),
        ("It is -2.5.", "-2.5"),
        ("So 9-4", "4"),
        ("12345678901234567891", "12345678901234567891"),
        ("none", None),
    ],
)
def test_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_a_missing_field_is_named(tmp_path):
    with pytest.raises(InputError, match="line 4 has no answer"):
        Records(tmp_path, [Record("line 4", question="Q")]).having("question", "answer")


@pytest.mark.parametrize("make", [tiny_models.llama, tiny_models.gpt2, tiny_models.bloom])
def test_a_padded_batch_and_its_fork_decode_as_each_sequence_alone(make):
    model, prompts = make(), [[5, 6, 7, 8], [9]]
    decoder = Decoder(model, prompts)
    fork = decoder.fork()
    decoder.advance(torch.tensor([[3], [3]]))
    fork.advance(torch.tensor([[10, 11], [10, 11]]))
    for each, more in ((decoder, [3]), (fork, [10, 11])):
        alone = torch.cat([model(torch.tensor([prompt + more])).logits[:, -1] for prompt in prompts])
        torch.testing.assert_close(each.logits, alone, atol=1e-5, rtol=1e-4)


def test_a_broken_model_is_refused_before_any_work(tmp_path):
    model = tiny_models.llama(max_position_embeddings=32)
    model.save_pretrained(tmp_path)
    settings = LanguageWorkload(model=tmp_path)
    with pytest.raises(InputError, match=r"model: .*tokenizer"):
        settings.checked()
    tiny_models.tokenizer().save_pretrained(tmp_path)
    assert settings.checked()[1]("w0")["input_ids"] == [2]
    with pytest.raises(InputError, match="length: this needs 33 tokens"):
        settings.require_room(33, "length")
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"NaN or infinite values in model.norm.weight"):
        settings.checked()


@pytest.mark.parametrize("make", [tiny_models.llama, tiny_models.gpt2])
def test_a_tree_gives_each_path_the_logits_that_it_has_alone(make):
    model, prompts = make(), [[3, 4, 5], [6]]
    decoder = Decoder(model, prompts, shared=[7, 8])
    assert decoder.can_branch
    tree = Tree(decoder)
    found = tree.grow([(1,), (2, 9)]) | tree.grow([(1, 9, 4), (2,), (2, 9, 9)])
    assert set(found) == {(1,), (2,), (2, 9), (1, 9), (1, 9, 4), (2, 9, 9)} and not tree.grow([(2,)])
    for path, logits in found.items():
        alone = [model(torch.tensor([[7, 8, *prompt, *path]])).logits[0, -1] for prompt in prompts]
        torch.testing.assert_close(logits, torch.stack(alone))


def test_a_model_that_makes_its_own_positions_cannot_branch():
    assert not Decoder(tiny_models.bloom(), [[3]]).can_branch
