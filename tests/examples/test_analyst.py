import os
import subprocess
import sys

import pytest

from examples import analyst
from sekisho import File, NotDoneError, SekishoError
from sekisho.testing import ScriptedModel, call
from tests.cli.server import Server

pandas = pytest.importorskip("pandas")

SALES = File("sales.csv", b"\xef\xbb\xbfregion,yen\r\nEast,300\r\nWest,450\r\nEast,200\r\n")
PNG = b"\x89PNG\r\n"
TOTALS = "import pandas as pd\ntotals = pd.{}.groupby('region')['yen'].sum()\nprint(totals.idxmax(), totals.max())\n"
DRAW = "_ = totals.plot.bar()"


def test_an_answer_without_a_chart_is_sent_back():
    model = ScriptedModel(
        call("python", code=TOTALS.format("read_csv('sales.csv')")),
        "East, as the chart shows.",
        call("python", code=DRAW),
        lambda request: request.messages[2].text,
    )
    answer, chart = analyst.analyse(SALES, "Which region sold the most?", model)
    assert answer == "East 500" and chart.data.startswith(PNG)
    assert "It begins:\nregion,yen\nEast,300\n" in model.requests[0].messages[0].text
    assert "no chart yet" in model.requests[2].messages[-1].text


def test_a_model_that_never_draws_gives_no_answer():
    with pytest.raises(NotDoneError, match="exhausted"):
        analyst.analyse(SALES, "Which?", ScriptedModel("See the chart.", repeat=True))


def test_a_broken_workbook_is_named_before_the_model_is_asked():
    with pytest.raises(SekishoError, match=r"Cannot read book\.xlsx"):
        analyst.analyse(File("book.xlsx", b"PK\x03\x04"), "Which?", ScriptedModel())


def test_as_a_script_it_turns_a_workbook_into_an_answer_and_a_chart(tmp_path):
    sales = pandas.DataFrame({"region": ["East", "West", "West"], "yen": [300, 150, 250]})
    sales.to_excel(tmp_path / "売上.xlsx", sheet_name="Q1", index=False)
    with Server() as server:
        server.says(call("python", code=TOTALS.format("read_excel('売上.xlsx')") + DRAW), "West.")
        environment = os.environ | {"SEKISHO_MODEL": "chat:scripted", "OPENAI_BASE_URL": server.url}
        command = [sys.executable, analyst.__file__, "売上.xlsx", "Which region sold the most?"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "West.\n", "Saved chart.png\n")
    assert "Sheet 'Q1':\nregion,yen\nEast,300\n" in server.heard()[1]
    assert any(text.startswith("West 400\n") for text in server.heard())
    assert (tmp_path / "chart.png").read_bytes().startswith(PNG)
