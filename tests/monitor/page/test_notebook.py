"""A real kernel runs a notebook, and a browser shows what its cells put out."""

import html
import re
import textwrap

import nbformat
from nbclient import NotebookClient

from support.browser import PATIENCE_S
from support.jobs import PATIENCE_S as CELL_PATIENCE_S
from support.jobs import SCRIPTS

MARKUP = """"></iframe><img src=x onerror="document.title='run'"> &amp; '"""

CELLS = {
    "set-up": f"""
        import sys
        sys.path.insert(0, {str(SCRIPTS)!r})
        from kit import *

        def train(interrupt=False, **options):
            model = nn.Linear(6, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            with paceline.Run(model, optimizer, regression(400), batch_size=4, epochs=3, **options) as run:
                run.set_metadata({{"note": {MARKUP!r}}})
                for epoch in run.epochs():
                    for x, y in epoch:
                        loss = F.mse_loss(model(x), y)
                        optimizer.zero_grad()
                        loss.backward()
                        optimizer.step()
                        run.log(loss=loss)
                        if interrupt and epoch.index == 1:
                            interrupt = signal.raise_signal(signal.SIGINT)
            return run
    """,
    "interrupted": "train(interrupt=True)",
    "resumed": "run = train(resume=True, dashboard=0)\nrun",
    "no summary": "quiet = train(summary=False)",
    "the run": "quiet",
    "monitor": "monitor = paceline.Monitor(epochs=2, save=False)\nmonitor.end_epoch({'acc': 0.5})",
    "the monitor": "monitor",
    "closed": "monitor.end_epoch({'acc': 0.75})\nmonitor.close()\nmonitor.close()",
}


def execute(home):
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source)) for source in CELLS.values()]
    client = NotebookClient(
        nbformat.v4.new_notebook(cells=cells), timeout=CELL_PATIENCE_S, allow_errors=True
    )
    client.execute(cwd=str(home))
    return {name: cell.outputs for name, cell in zip(CELLS, cells, strict=True)}


def frames(outputs):
    return [each.data["text/html"] for each in outputs if "text/html" in each.get("data", {})]


def printed(outputs):
    return "".join(each.get("text", "") for each in outputs)


def phase(outputs):
    (frame,) = frames(outputs)
    return re.search(r'"phase":"(\w+)"', html.unescape(frame))[1]


def test_the_report_shows_below_the_cell(tmp_path, monkeypatch, request):
    monkeypatch.setenv("JPY_SESSION_NAME", "work/study.ipynb")
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    cells = execute(tmp_path)

    errors = {name: o.ename for name in cells for o in cells[name] if o.output_type == "error"}
    assert errors == {"interrupted": "Interrupted"}
    first, _ = sorted(tmp_path.glob("runs/study-*"))
    assert f"make the Run with dir='{first}', resume=True" in printed(cells["interrupted"])
    assert "Ctrl-" not in printed(cells["interrupted"])
    assert phase(cells["interrupted"]) == "interrupted"
    assert re.findall(r"epoch (\d)/3  loss", printed(cells["resumed"])) == ["2", "3"]
    assert frames(cells["no summary"]) == frames(cells["monitor"]) == []
    assert phase(cells["the monitor"]) == "training"
    assert "epoch 2/2  acc=0.75" in printed(cells["closed"])
    assert {phase(cells[name]) for name in ("resumed", "the run", "closed")} == {"completed"}

    # Only now, because nbclient cannot run inside Playwright's event loop.
    page = request.getfixturevalue("browser").new_page(viewport={"width": 1100, "height": 940})
    page.set_default_timeout(PATIENCE_S * 1000)
    complaints, requests = [], []
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
    page.on("request", lambda request: requests.append(request.url))
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8>{frames(cells['resumed'])[0]}", encoding="utf-8")
    page.goto(notebook.as_uri())
    report = page.frame_locator("iframe")
    chart = report.locator(".chart").filter(has=report.get_by_role("heading", name="loss"))
    chart.scroll_into_view_if_needed()
    chart.locator(".main-svg .trace").first.wait_for()

    drawn = chart.locator(".plot").evaluate("plot => plot.data.map(({name, x}) => [name, x])")
    assert len(dict(drawn)["epoch"]) == 3
    assert report.get_by_text(MARKUP, exact=True).count() == 1
    assert report.locator("body").evaluate("() => origin") == "null"
    assert page.locator("body > *").count() == 1
    report.locator('#workers a[href="#rank=0"]').click()
    report.locator("#breadcrumb").get_by_text("rank 0").wait_for()
    assert (complaints, requests) == ([], [notebook.as_uri()])
