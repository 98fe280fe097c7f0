"""Files as people save them give the clean file's items, and a bad row is named."""

import json
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lamina.evals.data.draws import draw_by_swapping, draw_in_order
from lamina.evals.tasks import TASKS
from llama_cpp_files import multiple_choice_bytes

HELLASWAG = (
    "Roof: A man sits. he\n3\nskis.\nrips; tiles.\nsings.\npulls.\nGym: She, é\n0\na\nb\u2028c\nd\ne\n"
)
WINOGRANDE = '0,"Ann, not Bo; so _ said ""hi"".",Ann,Bo,2\n1,The _ was big.,egg,oven,1\n'
TABLE = 'question,A,B,C,answer\n"Red,\nmostly?",blood,grass,sky,A\nBarks?,cat,cow,dog,C\nWet?,sand,sea,,B\n'
LINES = '{"question": "Red?", "choices": ["blood", "sky"], "answer": 0}\n' * 2
CLEAN = [
    ("hellaswag", "a.txt", HELLASWAG),
    ("winogrande", "a.csv", WINOGRANDE),
    ("multiple_choice", "a.csv", TABLE),
    ("multiple_choice", "a.jsonl", LINES),
    ("generation", "a.jsonl", LINES),
    ("lambada", "a.jsonl", '{"text": "one two"}\n{"text": "three\\n four"}\n'),
]
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank rows": lambda text: ("\n" + text[::-1].replace("\n", "\n \n\n", 2)[::-1]).encode(),
    "no last newline": lambda text: text[:-1].encode(),
}


@pytest.fixture
def read(tmp_path):
    """Each item, less its place."""

    def read(type, name, content, **keys):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        task = TASKS[type](data=name, **keys).resolved(lambda key: tmp_path)
        return [tuple(getattr(sample, "item", sample))[1:] for sample in task.read()]

    return read


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("type, name, text", CLEAN, ids=[f"{type}-{name}" for type, name, _ in CLEAN])
def test_a_saved_file_reads_as_the_clean_one(read, type, name, text, way):
    assert read(type, name, SAVED[way](text)) == read(type, name, text)


def test_hellaswag(read):
    assert read("hellaswag", "a.txt", HELLASWAG.replace("\n3\n", " \nD\n")) == [
        ("Roof: A man sits. he", ["skis.", "rips; tiles.", "sings.", "pulls."], [3]),
        ("Gym: She, é", ["a", "b\u2028c", "d", "e"], [0]),
    ]
    row = {"activity_label": "Home", "ctx_a": "[header] How [title] Go", "ctx_b": "it", "label": "1"}
    assert read("hellaswag", "a.jsonl", jsonl(row | {"endings": ["[step] a", "b"]})) == [
        ("Home: How. Go It", [" a", "b"], [1])
    ]


@pytest.mark.parametrize(
    "text",
    [
        WINOGRANDE,
        '0;"Ann, not Bo; so _ said ""hi"".";Ann;Bo;B\n;;;;\n1;The _ was big.;egg;oven;a\n',
        'Answer\tOption 1\tOption 2\tSentence\n2\tAnn\tBo\tAnn, not Bo; so _ said "hi".\n'
        "1.0\tegg\toven\tThe _ was big.",
    ],
)
def test_winogrande(read, text):
    assert read("winogrande", "a.csv", text) == [
        ('Ann, not Bo; so _ said "hi".', ["Ann", "Bo"], [1]),
        ("The _ was big.", ["egg", "oven"], [0]),
    ]


@pytest.mark.parametrize("answers", ["AC", "ac", "02", "13", ["(A)", "3"], [0, 2], [1, 3], ["red", "blue"]])
def test_labels(read, answers):
    rows = [{"question": "?", "choices": ["red", "green", "blue"], "answer": answer} for answer in answers]
    assert [right for *_, right in read("multiple_choice", "a.jsonl", jsonl(*rows))] == [[0], [2]]


def test_digits_that_may_count_from_either_need_the_key(read, refused):
    text = "question;A;B;C;answer\nOne?;x;y;z;1\nTwo?;x;y;z;2\n"
    with refused("line 2", "from_0 or from_1"):
        read("multiple_choice", "a.csv", text)
    assert [right for *_, right in read("multiple_choice", "a.csv", text, labels="from_1")] == [[0], [1]]


def test_public_layouts(read):
    arc = {"question": "Q", "choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"}
    assert read("arc", "a.jsonl", jsonl(arc)) == [("Question: Q\nAnswer:", ["x", "y", "z"], [1])]
    truthful = [{"question": "Q", "mc1_targets": {"x": 1, "y": 0}, "mc2_targets": {"y": 0, "x": 1, "z": 1}}]
    assert read("truthfulqa", "a.json", json.dumps(truthful, indent=2)) == [("Q: Q\nA:", ["x", "y"], [0])]
    assert read("truthfulqa", "a.json", json.dumps(truthful), choices="mc2_targets")[0][2] == [1, 2]
    lettered = [("Q\nA. a\nB. b\nC. c\nD. d\nAnswer:", list("ABCD"), [3])]
    assert read("mmlu", "a.csv", "Q,a,b,c,d,D\n") == lettered
    assert (
        read("mmlu", "a.jsonl", jsonl({"question": "Q ", "choices": list("abcd"), "answer": 3})) == lettered
    )
    binary = multiple_choice_bytes([("Q é", ["x", "y"], [0, 1]), ("R", ["a", "b", "c"], [1, 0, 1])])
    assert read("multiple_choice", "a.bin", binary) == [("Q é", ["x", "y"], [1]), ("R", list("abc"), [0, 2])]


def test_templates_leave_the_data_as_text(read):
    keys = {"prompt": '{{row["the text"]}} is', "choices": ["good", "{{bad}}!"], "answer": "{{y}}"}
    assert read("multiple_choice", "a.csv", "the text,Good,bad,y\n{{7*7}} <b>,g,b,B\n", **keys) == [
        ("{{7*7}} <b> is", ["g", "b!"], [1])
    ]


@pytest.mark.parametrize("prompt", ["{question}", "{{question", "{{ question | nothing }}"])
def test_a_bad_template_is_refused_with_the_keys(prompt):
    with pytest.raises(ValueError, match="prompt"):
        TASKS["generation"](data="a", prompt=prompt)


@pytest.mark.parametrize(
    "type, name, content, words",
    [
        ("hellaswag", "a.txt", HELLASWAG.replace("a\nb", "b") * 2, ["line 14", "none of 4"]),
        ("hellaswag", "a.txt", HELLASWAG + "More\n1\n", ["line 13", "the last has 2"]),
        ("winogrande", "a.csv", WINOGRANDE + "2,No blank,a,b,1", ["line 3", "no blank"]),
        ("winogrande", "a.csv", WINOGRANDE + "2,A _,a,b,3", ["line 3", "'3'"]),
        ("winogrande", "a.csv", WINOGRANDE + "2,A, _,a,b,1", ["line 3", "number 6"]),
        ("winogrande", "a.csv", WINOGRANDE + '2,"A _,a,b,1\n3,B _,a,b,1', ["line 3", "quotes"]),
        ("winogrande", "a.csv", WINOGRANDE.encode() + b"2,\xe9 _,a,b,1", ["line 3", "UTF-8"]),
        ("arc", "a.csv", TABLE + "Hot?,a,b,c,D", ["line 6", "'D'"]),
        ("arc", "a.csv", TABLE + ",a,b,c,A", ["line 6", "question is empty"]),
        ("arc", "a.csv", "question,A,A\n", ["line 1", "twice"]),
        ("arc", "a.csv", "question,A,B\n", ["no rows"]),
        ("arc", "a.jsonl", LINES + "\n{", ["line 4", "JSON"]),
        ("arc", "a.jsonl", LINES + "7", ["line 3", "object"]),
        ("arc", "a.jsonl", LINES + "[" * 100_000, ["line 3", "nests"]),
        ("arc", "a.jsonl", LINES + jsonl({"choices": ["a", "b"], "answer": 0}), ["line 3", "question"]),
        ("arc", "a.jsonl", LINES + jsonl({"question": "?", "choices": ["a", None], "answer": 0}), ["line 3"]),
        ("arc", "a.json", '[{"question": "?", "choices": ["a", "b"]}]', ["row 1", "answer"]),
        ("arc", "a.bin", multiple_choice_bytes([("Q", ["x", "y"], [0, 1])])[:-9], ["task 1", "cut short"]),
        ("arc", "a.bin", struct.pack("<II", 1000, 8), ["1000 tasks"]),
        ("lambada", "a.jsonl", '{"text": "a b"}\n{"text": "a \\ud800"}', ["line 2", "surrogate"]),
        ("lambada", "a.jsonl", '{"text": "word"}', ["line 1", "two words"]),
        ("perplexity", "a.txt", " \n", ["empty"]),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_row_is_named_even_past_the_limit(read, refused, type, name, content, words):
    with refused(name, *words):
        read(type, name, content, **{"chunks" if type == "perplexity" else "limit": 1})


def test_perplexity_text_stands_as_it_is(tmp_path, refused):
    (path := tmp_path / "a.txt").write_bytes((text := "\ufeffa\r\n\r\nb\\n\n").encode())
    assert TASKS["perplexity"](data=str(path)).read() == text
    for missing in tmp_path, tmp_path / "none":
        with refused(missing):
            TASKS["perplexity"](data=str(missing)).read()


def test_shots_are_never_scored(tmp_path, refused):
    for name, questions in {"a.jsonl": "abcdad", "b.jsonl": "xby"}.items():
        (tmp_path / name).write_text(jsonl(*({"question": text, "answer": text * 2} for text in questions)))

    def read(**keys):
        task = TASKS["generation"](data="a.jsonl", prompt="question", description="Do. ", **keys)
        return list(map(task.plain, task.resolved(lambda key: tmp_path).read()))

    assert read(shots=2) == ["Do. a aa\n\nd dd\n\nb", "Do. a aa\n\nd dd\n\nc"]
    assert read(shots=2, shots_data="b.jsonl", limit=2) == ["Do. x xx\n\nb bb\n\na", "Do. x xx\n\nb bb\n\nc"]
    with refused("none is left"):
        read(shots=5)
    with refused("b.jsonl", "too few"):
        read(shots=4, shots_data="b.jsonl")


def test_draws_are_those_that_llama_cpp_printed():
    assert draw_in_order(range(10042), 6) == [4187, 10013, 7233, 9363, 1, 1286]
    assert draw_by_swapping(range(1266), 5) == [527, 1261, 910, 1177, 0]


@pytest.mark.parametrize(
    "type, name, count",
    [
        ("hellaswag", "hellaswag_val_full.txt", 10042),
        ("winogrande", "winogrande-debiased-eval.csv", 1267),
        ("arc", "arc_challenge_test.jsonl", 1172),
        ("truthfulqa", "truthfulqa_mc_task.json", 817),
        ("lambada", "lambada_openai_test.jsonl", 5153),
        ("gsm8k", "gsm8k_test.jsonl", 1319 - 5),
    ],
)
def test_public_files_are_read_whole(shared_data, type, name, count):
    assert len(TASKS[type](data=str(shared_data / "evals" / name)).read()) == count


def test_parquet(read, tmp_path):
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parquet.write_table(pyarrow.Table.from_pylist(list(map(json.loads, LINES.splitlines()))), tmp_path / "b")
    assert read("arc", "a.parquet", (tmp_path / "b").read_bytes()) == read("arc", "a.jsonl", LINES)


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = self.path.startswith("/datasets/org/set/resolve/") and self.path.endswith("/test/a.jsonl")
        self.send_response(200 if found else 404)
        headers = {"Content-Length": len(LINES) * found, "ETag": "b" * 40, "X-Repo-Commit": "a" * 40}
        for name, value in (headers | {"X-Error-Code": "" if found else "EntryNotFound"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(LINES.encode() * (found and self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_a_file_on_the_hub(tmp_path, monkeypatch, refused):
    from huggingface_hub import constants, hf_hub_url

    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (
            settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        ).items():
            monkeypatch.setattr(constants, name, value)
        assert hf_hub_url("org/set", "file").startswith(url)
        task = TASKS["arc"](data="hf://datasets/org/set@v1/test/a.jsonl").resolved(lambda key: Path("else"))
        assert len(task.read()) == 2
        assert [file.read_text() for file in task.files()] == [LINES]
        with refused("org/set/b.jsonl", "no such file"):
            TASKS["arc"](data="hf://datasets/org/set/b.jsonl").read()
        with refused("org/repo/file"):
            TASKS["arc"](data="hf://datasets/a.jsonl").read()
        hub.shutdown()


def test_tasks_import_no_jax():
    code = "import sys, lamina.evals.tasks; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("type", "row", "cause"),
    [
        ("lambada", {"text": None}, "the field text is null"),
        ("generation", {"question": None, "answer": "a"}, "the field question is null"),
        ("truthfulqa", {"question": "q", "mc1_targets": {"a": 1, "b": "N/A"}}, "label of 0 or 1"),
        ("arc", {"question": "q", "choices": {"choices": ["a", "b"], "labels": [1, "1"]}}, "label of 0 or 1"),
    ],
)
def test_a_bad_value_is_not_called_missing(read, refused, type, row, cause):
    with refused("line 1", cause):
        read(type, "a.jsonl", json.dumps(row))


def test_the_choices_0_and_1_are_not_taken_for_marks(read):
    row = {"question": "1 - 1?", "choices": {"A": 0, "B": 1}, "answer": "A"}
    assert read("arc", "a.jsonl", json.dumps(row), prompt="question") == [("1 - 1?", ["0", "1"], [0])]
