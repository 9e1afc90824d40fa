"""The report of a study, in headless Chromium."""


def test_the_first_screen_says_what_to_do(lab, open_page):
    lab.configure({"majority": 1.0, "better": 3.0, "worse": 0.3}, seeds=3)
    lab.compare()
    page = open_page(lab.out / "report.html")
    assert page.locator(".headline").inner_text().startswith("Switch to better: it beats majority")
    best = lab.out / lab.summary()["data_sets"][0]["best_run"]["run"]
    assert f"marginal-abuse evaluate {best}" in page.locator("pre").first.inner_text()
    for part in (".headline", "pre", "img"):
        box = page.locator(part).first.bounding_box()
        assert box["y"] + box["height"] < 800
    mean = lab.results().filter(method="better")["test_pr_auc"].mean()
    assert f"{mean:.3f}" in page.locator("tr", has_text="better").first.inner_text()
    assert f"marginal-abuse compare --config {lab.config}" in page.locator("pre").last.inner_text()


def test_axes_and_failures_are_shown_and_names_stay_text(lab, open_page):
    name = "=<img src=x onerror=alert(1)>$\\frac$[/b]"
    axes = {"data.train_fraction": [1.0, 0.5]}
    lab.configure({"majority": 1.0, name: 3.0, "broken": 2.0}, axes=axes)
    (lab.folder / "raise-2.0").touch()
    assert f"Switch to {name}" in lab.compare().out
    assert f"'{name}" in lab.results()["method"]
    page = open_page(lab.out / "report.html", width=390)
    text = page.inner_text("main")
    for expected in (f"Switch to {name}", "the loss is <b>NaN</b>", "Some runs failed"):
        assert expected in text
    assert "Gain in test PR AUC over data.train_fraction=1.0" in text
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
