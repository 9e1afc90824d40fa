"""The APIs give `score`'s probabilities, to their own official clients."""

import gzip
import json
import math
from pathlib import Path

import httplib2
import openai
import pytest
from googleapiclient import discovery
from googleapiclient.errors import HttpError
from openai.types import ModerationCreateResponse

from marginal_abuse.errors import UserError
from marginal_abuse.serving import Scorer, score
from marginal_abuse.serving.web.settings import ATTRIBUTES, CATEGORIES
from marginal_abuse.tasks import Binary, Classes, Grades

TEXTS = ["you are a fool", "have a good day 🙂", "so rude " * 60, "the the the"]
POSTS = ["what a day", "", "you", "so good"]
ANALYZE = "/v1alpha1/comments:analyze"


def expected(served, texts=TEXTS, posts=None):
    posts = posts or [""] * len(texts)
    rows = [{"text": text, "post": post} for text, post in zip(texts, posts, strict=True)]
    return score(served.scorer, rows).drop("item")


def moderations(served, key="unused"):
    options = {"max_retries": 0, "http_client": openai.DefaultHttpxClient(trust_env=False)}
    client = openai.OpenAI(base_url=f"{served.server.url}/v1", api_key=key, **options)
    return served.stack.enter_context(client).moderations


def analyzer(served, key="unused"):
    client = discovery.build(
        "commentanalyzer",
        "v1alpha1",
        developerKey=key,
        discoveryServiceUrl=f"{served.server.url}/$discovery/rest?version=v1alpha1",
        static_discovery=False,
        cache_discovery=False,
        http=httplib2.Http(proxy_info=None),
    )
    comments = served.stack.enter_context(client).comments()
    return lambda body, **parameters: comments.analyze(body=body, **parameters).execute()


def asking(text, *names, **more):
    return {"comment": {"text": text}, "requestedAttributes": {n: {} for n in names}, **more}


def answered(result):
    """The scores of the categories that OpenAI's reply says it applied to the text."""
    types = result.category_applied_input_types.model_dump(by_alias=True)
    scores = result.category_scores.model_dump(by_alias=True)
    return {name: score for name, score in scores.items() if types[name] == ["text"]}


def values(analysis):
    return {name: own["summaryScore"]["value"] for name, own in analysis["attributeScores"].items()}


def test_score_gives_the_commands_rows(binary, several):
    rows = [pytest.approx(row, abs=1e-6) for row in expected(binary).to_dicts()]
    assert binary.score(*TEXTS).json() == {"model": binary.scorer.model_id, "results": rows}
    assert binary.score().json()["results"] == []
    rows = [pytest.approx(row, abs=1e-6) for row in expected(several, posts=POSTS).to_dicts()]
    for contexts in ({"post": POSTS}, [post or None for post in POSTS]):
        found = several.http.post("/score", json={"texts": TEXTS, "contexts": contexts})
        assert found.json()["results"] == rows


def test_score_refuses_a_context_that_is_missing_or_not_read(binary, several):
    assert "lacks 'post'" in several.score("a").json()["detail"]
    for served, contexts, message in [
        (binary, ["b"], "trained without context"),
        (several, ["b", "c"], "has 2 values"),
        (several, ["b" * 30_000], "context at position 0 has 30,000 characters"),
    ]:
        found = served.http.post("/score", json={"texts": ["a"], "contexts": contexts})
        assert (found.status_code, message in found.json()["detail"]) == (400, True)


def test_openais_client_with_one_question(start, released):
    middle = Scorer.load(released("v1")).probabilities(TEXTS).mean()
    served = start(scorer=Scorer.load(released("v1"), threshold=middle))
    client, table = moderations(served), expected(served)
    results = client.create(input=TEXTS, model="omni-moderation-latest").results
    assert [r.category_scores.harassment for r in results] == pytest.approx([*table["probability"]])
    assert [r.categories.harassment for r in results] == [r.flagged for r in results]
    assert [r.flagged for r in results] == table["flagged"].to_list()
    assert 0 < table["flagged"].sum() < len(table)
    reply = client.with_raw_response.create(input=TEXTS).text
    typed = ModerationCreateResponse.model_validate_json(reply, strict=True)
    assert typed.model == served.scorer.model_id
    for result in typed.results:
        assert answered(result).keys() == {"harassment"}
        assert (result.categories.illicit, result.category_scores.self_harm) == (False, 0)

    whole = expected(served, ["\n".join(TEXTS[:2])])["probability"].item()
    for given in ("\n".join(TEXTS[:2]), [{"type": "text", "text": text} for text in TEXTS[:2]]):
        (result,) = client.create(input=given).results
        assert result.category_scores.harassment == pytest.approx(whole)
    with pytest.raises(openai.BadRequestError, match="reads no images") as caught:
        client.create(input=[{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "unsupported_input")


def test_openais_client_with_several_questions(start, several):
    mapping = {"harassment": "rude", "violence": "severity.at_least_2", "hate": "target.is_person"}
    served = start("v2", categories=mapping)
    served.scorer.threshold = {"rude": 1, "severity.at_least_2": None, "target.is_person": 0}
    with pytest.raises(openai.BadRequestError, match="no threshold for 'violence'"):
        moderations(served).create(input=TEXTS)
    served.scorer.threshold = {"severity.at_least_2": 1}
    table = expected(served, posts=POSTS)
    results = moderations(served).create(input=TEXTS, extra_body={"contexts": POSTS}).results
    assert results == moderations(served).create(input=TEXTS, extra_body={"context": POSTS}).results
    for result, row in zip(results, table.to_dicts(), strict=True):
        scores = {name: row[f"{own}.probability"] for name, own in mapping.items()}
        assert answered(result) == pytest.approx(scores, abs=1e-6)
        own = result.categories
        assert (own.harassment, own.violence, own.hate, result.flagged) == (
            False,
            False,
            True,
            True,
        )

    row = expected(several).row(0, named=True)
    (result,) = moderations(several).create(input=TEXTS[0], extra_body={"contexts": [""]}).results
    assert answered(result) == pytest.approx(
        {"harassment": row["rude.probability"], "severity": row["severity.at_least_1.probability"]}
    )


def test_a_model_answers_under_its_subject_and_never_under_another(start, edited):
    spam = start(scorer=edited("spam", subject="spam"))
    with pytest.raises(openai.BadRequestError, match=r"answers spam.*--categories"):
        moderations(spam).create(input="a")
    assert values(
        analyzer(spam)(asking("a", "SPAM", "TOXICITY", dropUnsupportedAttributes=True))
    ).keys() == {"SPAM"}
    assert spam.http.post("/predict", json={"inputs": "a"}).json()[0]["label"] == "spam"
    assert CATEGORIES.decisions({"": Binary()}, None, "self_harm") == {"self-harm": ""}


def test_no_api_scores_without_the_context(several):
    for path, body in [
        ("/v1/moderations", {"input": "a"}),
        ("/predict", {"inputs": "a"}),
        ("/predict", {"inputs": [["b", "a"], ["a"]]}),
        *((ANALYZE, asking("a", "RUDE", context=c)) for c in (None, {}, {"entries": None})),
    ]:
        found = several.http.post(path, json=body)
        assert (found.status_code, "'post'" in found.text) == (400, True)


def test_predict_has_the_shape_of_text_embeddings_inference(binary, several):
    def predict(served, inputs, **more):
        return served.http.post("/predict", json={"inputs": inputs, **more}).json()

    chances = expected(binary)["probability"]
    rows = [[{"label": "harassment", "score": pytest.approx(p, abs=1e-6)}] for p in chances]
    assert predict(binary, TEXTS[0], truncate=None) == rows[0]
    assert predict(binary, TEXTS) == predict(binary, [[text] for text in TEXTS]) == rows
    (raw,) = predict(binary, TEXTS[0], raw_scores=True)
    assert 1 / (1 + math.exp(-raw["score"])) == pytest.approx(chances[0])
    assert predict(binary, "a " * 10_240 + "fool", truncate=True) == predict(binary, "a " * 10_240)
    assert predict(binary, [["b", "a"]])["error_type"] == "Validation"

    row = expected(several, TEXTS[:1], POSTS[:1]).row(0, named=True)
    found = predict(several, [POSTS[0], TEXTS[0]])
    assert predict(several, [[POSTS[0], TEXTS[0]]]) == [found]
    scores = {each["label"]: each["score"] for each in found}
    assert [*scores.values()] == sorted(scores.values(), reverse=True)
    assert len(scores) == len(several.scorer.decisions)
    assert [scores["harassment"], scores["target.is_person"]] == pytest.approx(
        [row["rude.probability"], row["target.is_person.probability"]]
    )


def test_without_a_threshold_no_text_passes_for_harmless(start):
    served = start()
    served.scorer.threshold = None
    with pytest.raises(openai.BadRequestError, match="no threshold"):
        moderations(served).create(input="a")
    assert served.score("a").json()["results"][0]["flagged"] is None


def test_googles_client_with_one_question(binary):
    analyze, probability = analyzer(binary), expected(binary)["probability"][1]
    found = analyze(
        asking(TEXTS[1], "TOXICITY", languages=["en"], clientToken="7", doNotStore=True)
    )
    own = {"value": pytest.approx(probability), "type": "PROBABILITY"}
    spans = [{"begin": 0, "end": len(TEXTS[1]) + 1, "score": own}]  # an emoji is two UTF-16 units
    assert found["attributeScores"] == {"TOXICITY": {"summaryScore": own, "spanScores": spans}}
    assert (found["languages"], found["clientToken"]) == (["en"], "7")

    for offset, given in ((-1e-3, True), (1e-3, False)):
        asked = {"requested_attributes": {"TOXICITY": {"scoreThreshold": probability + offset}}}
        assert ("attributeScores" in analyze({"comment": {"text": TEXTS[1]}, **asked})) == given
    with pytest.raises(HttpError, match=r"no score for 'THREAT'.*scores 'TOXICITY'"):
        analyze(asking("a", "TOXICITY", "THREAT"))
    found = analyze(asking(TEXTS[1], "TOXICITY", "THREAT", dropUnsupportedAttributes=True))
    assert values(found) == {"TOXICITY": pytest.approx(probability)}
    for text, kind in (("", "COMMENT_EMPTY"), ("a" * 20_481, "COMMENT_TOO_LONG")):
        with pytest.raises(HttpError) as caught:
            analyze(asking(text, "TOXICITY"))
        assert (caught.value.status_code, caught.value.error_details[0]["errorType"]) == (400, kind)


def test_perspective_takes_what_googles_own_server_takes(binary):
    body = asking(TEXTS[1], "TOXICITY")
    usual = binary.http.post(ANALYZE, json=body).json()
    assert values(usual)
    parameters = {
        "fields": "attributeScores",
        "quotaUser": "7",
        "prettyPrint": False,
        "x__xgafv": "2",
    }
    assert analyzer(binary)(body, alt="json", **parameters) == usual
    unquoted = f"{{comment: {{text: '{TEXTS[1]}'}},\n requestedAttributes: {{TOXICITY:{{}}}} }}"
    nulls = body | dict.fromkeys(["context", "languages", "spanAnnotations", "doNotStore"])
    nulls["context"] = {"entries": [{"text": None}], "articleAndParentComment": None}
    for content in (unquoted, json.dumps(nulls)):
        assert binary.http.post(ANALYZE, content=content).json() == usual
        packed = gzip.compress(content.encode())
        chunks = iter([packed[:9], packed[9:]])  # as Google's Java client sends it
        found = binary.http.post(ANALYZE, content=chunks, headers={"content-encoding": "gzip"})
        assert found.json() == usual
    assert "COMMENT_EMPTY" in binary.http.post(ANALYZE, json=body | {"comment": None}).text


def test_discovery_gives_the_address_that_a_proxy_was_called_at(binary):
    for headers, root in [
        ({"host": "mod.example", "x-forwarded-proto": "https"}, "https://mod.example/"),
        (
            {"x-forwarded-host": "a.example:8, b.example", "x-forwarded-prefix": "/mod/"},
            "http://a.example:8/mod/",
        ),
    ]:
        assert binary.http.get("/$discovery/rest", headers=headers).json()["rootUrl"] == root


def test_a_browser_is_let_in_only_from_the_origins_named(start, binary):
    served, origin = start(cors_origins=["https://a.example"], api_key="k"), "https://a.example"
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-goog-api-key",
    }
    for reply, allowed in [
        (served.http.options(ANALYZE, headers={"origin": origin, **asks}), origin),
        (served.http.post(ANALYZE, headers={"origin": origin}), origin),  # so it can read the 401
        (served.http.options(ANALYZE, headers={"origin": "https://b.example", **asks}), None),
        (binary.http.options(ANALYZE, headers={"origin": origin, **asks}), None),
    ]:
        assert reply.headers.get("access-control-allow-origin") == allowed
        assert reply.is_success == (reply.request.method == "OPTIONS" and bool(allowed))


def test_perspective_with_several_questions_and_context(start, several):
    served = start("v2", attributes={"TOXICITY": "rude", "SEVERE_TOXICITY": "severity.at_least_3"})
    row = expected(served, TEXTS[:1], ["you\nwhat a day"]).row(0, named=True)
    context = {"entries": [{"text": "you"}, {"text": "what a day"}]}
    body = asking(TEXTS[0], "TOXICITY", "SEVERE_TOXICITY", context=context, languages="en")
    assert values(served.http.post(ANALYZE, json=body).json()) == pytest.approx(
        {
            "TOXICITY": row["rude.probability"],
            "SEVERE_TOXICITY": row["severity.at_least_3.probability"],
        }
    )
    pair = {"article": {"text": "you"}, "parentComment": {"text": "what a day"}}
    same = served.http.post(ANALYZE, json=body | {"context": {"articleAndParentComment": pair}})
    assert same.json() == served.http.post(ANALYZE, json=body).json()
    for unread in ({"entry": []}, context | {"articleAndParentComment": pair}):
        assert served.http.post(ANALYZE, json=body | {"context": unread}).status_code == 400
    assert several.http.post(ANALYZE, json=body).json()["error"]["status"] == "INVALID_ARGUMENT"
    found = several.http.post(
        ANALYZE, json=asking(TEXTS[0], "RUDE", context={"entries": []})
    ).json()
    assert values(found) == {"RUDE": pytest.approx(expected(several)["rude.probability"][0])}


def test_score_explains_as_the_command_does_and_counts_only_the_texts_sent(start, released):
    scorer = Scorer.load(released("v2"), threshold=0)
    served, body = start(scorer=scorer), {"texts": TEXTS, "contexts": POSTS, "explain": True}
    results = served.http.post("/score", json=body).json()["results"]
    table = scorer.explain(TEXTS, POSTS)
    assert any(table["reason"])
    for name in ("reason", "reason_spans", "reason_decision"):
        assert [result[name] for result in results] == table[name].to_list()
    assert served.metric("texts_total") == len(TEXTS) < served.metric("batch_texts_sum")
    refused = served.http.post("/score", json=body | {"texts": ["a"] * 9, "contexts": [""] * 9})
    assert "has 9 texts, and the limit is 8" in refused.json()["detail"]


def test_perspectives_spans_are_sentences_in_utf_16_when_asked_for(binary):
    sentences = ["Have a good day 🙂!", "you are a fool", "So rude."]
    text, analyze = " {} {}\n\n{}".format(*sentences), analyzer(binary)

    def spans(text, **asked):
        body = asking(text, spanAnnotations=True) | {"requestedAttributes": {"TOXICITY": asked}}
        found = analyze(body)["attributeScores"]["TOXICITY"]["spanScores"]
        units = text.encode("utf-16-le")
        parts = [units[2 * span["begin"] : 2 * span["end"]].decode("utf-16-le") for span in found]
        alone = binary.scorer.probabilities(parts)
        assert [span["score"]["value"] for span in found] == pytest.approx(alone, abs=1e-6)
        return parts

    assert spans(text) == sentences
    assert spans(" \n") == [" \n"]
    assert spans("No. " * 17) == ["No. No. No."] * 5 + ["No. No."]  # --max_texts is 8
    *alone, whole = binary.scorer.probabilities([*sentences, text])
    kept = [sentence for sentence, own in zip(sentences, alone, strict=True) if own >= whole]
    assert spans(text, scoreThreshold=whole - 1e-6) == kept != sentences


def test_each_client_sends_the_key_in_its_own_way(start, monkeypatch):
    monkeypatch.setenv("MARGINAL_ABUSE_API_KEY", "sesame\n")
    served = start()
    assert moderations(served, "sesame").create(input="a").results
    assert values(analyzer(served, "sesame")(asking("a", "TOXICITY")))
    assert served.http.get("/metrics", headers={"x-goog-api-key": "sesame"}).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        moderations(served, "sesam").create(input="a")
    with pytest.raises(HttpError, match="401"):
        analyzer(served, "sésame")(asking("a", "TOXICITY"))
    statuses = {"/metrics": 401, "/score": 401, "/predict": 401, "/healthz": 200, "/docs": 200}
    assert {path: served.http.get(path).status_code for path in statuses} == statuses
    assert served.http.head("/healthz").status_code == 200


def test_the_api_page_is_self_contained_and_its_examples_run(several):
    assert "http" not in several.http.get("/docs").text
    document = several.http.get("/openapi.json").json()
    posts = {path: own["post"] for path, own in document["paths"].items() if "post" in own}
    assert posts.keys() == {"/score", "/v1/moderations", ANALYZE, "/predict"}
    for path, route in posts.items():
        (example,) = route["requestBody"]["content"]["application/json"]["schema"]["examples"]
        shown = route["responses"]["200"]["content"]["application/json"]["example"]
        found = several.http.post(path, json=example)
        assert (found.status_code, len(found.json())) == (200, len(shown))
        assert found.json() == shown or found.json().keys() == shown.keys()
    assert '"target.predicted": {"type": "string"}' in json.dumps(posts["/score"])


@pytest.mark.parametrize(
    ("tasks", "categories", "attributes"),
    [
        ({"insult": Binary()}, {"harassment": "insult"}, {"TOXICITY": "insult"}),
        ({"": Grades(("0", "1", "2"))}, {"harassment": "at_least_1"}, {"TOXICITY": "at_least_1"}),
        ({"": Classes(("fine", "hate", "spam"))}, {}, {}),
        (
            {"Self harm": Binary(), "threat": Binary(), "topic": Classes(("a", "b", "c"))},
            {"self-harm": "Self harm", "threat": "threat"},
            {"SELF_HARM": "Self harm", "THREAT": "threat"},
        ),
    ],
)
def test_default_names(tasks, categories, attributes):
    assert CATEGORIES.decisions(tasks, None) == categories
    assert ATTRIBUTES.decisions(tasks, None) == attributes


def test_a_question_that_the_default_names_leave_out_is_named(monkeypatch):
    said = []
    monkeypatch.setattr("marginal_abuse.serving.web.settings.logger.warning", said.append)
    tasks = {"threat": Binary(), "topic": Classes(("a", "b", "c"))}
    CATEGORIES.decisions(tasks, None)
    assert "'topic'" in said.pop()
    ATTRIBUTES.decisions(tasks, None)
    assert "'{TOXICITY: topic.is_c}'" in said.pop()
    CATEGORIES.decisions(tasks | {"topic": Binary()}, None)
    CATEGORIES.decisions(tasks, {"hate": "threat"})
    assert not said


def test_chosen_names():
    lone, two = {"": Binary()}, {"a": Binary(), "b": Grades(("0", "1", "2"))}
    assert CATEGORIES.decisions(lone, ["hate", "sexual"]) == {"hate": "", "sexual": ""}
    assert CATEGORIES.decisions(two, {"hate": "b"}) == {"hate": "b.at_least_1"}
    for tasks, given, message in [
        (lone, {"hate": "slur"}, "give a list"),
        (two, ["hate"], "Say which"),
        (two, {"a": "hate"}, "put one of 'a', 'b.at_least_1'"),
    ]:
        with pytest.raises(UserError, match=message):
            CATEGORIES.decisions(tasks, given)


def test_the_example_in_the_docs(released, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[3] / "docs/serving.md").read_text()
    (tmp_path / "bundle").symlink_to(released("v1"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(page.split("```python")[1].split("```")[0], {})
    row = Scorer.load("bundle").table(["You are a fool."]).row(0, named=True)
    assert capsys.readouterr().out == f"{row['flagged']} {row['probability']}\n"


def test_a_run_is_served_as_its_bundle(start, released, several):
    served, body = start(scorer=released("v2").parent), {"texts": ["so rude"], "contexts": ["hi"]}
    found, expected = (
        s.http.post("/score", json=body).json()["results"] for s in (served, several)
    )
    assert found[0] == pytest.approx(expected[0], abs=1e-4)
