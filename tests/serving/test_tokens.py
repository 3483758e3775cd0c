import pytest
from support.deployed import served
from support.feedback import learned, predicted, teach

from branchfit.errors import BranchFitError
from branchfit.serving.tokens import TokenFile

pytestmark = pytest.mark.usefixtures("prompt")
ANNA, BOB, OWNER = "0070070070070070", "b" * 16, "owner"
USERS = f"""
anna: {{token: {ANNA}, heads: [anna, anna/*], shared: plain}}
bob: {{token: {BOB}, heads: robert, shared: [plain]}}
"""


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens.yaml").write_text(USERS)
    return tmp_path / "tokens.yaml"


def signed(client, token):
    client.headers["Authorization"] = f"Bearer {token}"
    return client


def probes(client, head):
    """Every way to ask about a head, with the head's name blanked out."""
    question = {"texts": ["a"], "heads": [head]}
    responses = [
        client.post("/predict", json=question),
        client.post("/explain", json=question),
        teach(client, head, ["a"], ["pos"]),
        teach(client, "anna/copy", ["a"], ["pos"], base=head),
        client.get("/feedback", params={"head": head}),
        client.post("/restore", json={"head": head, "version": 0}),
        client.delete("/feedback", params={"head": head}),
    ]
    return [(response.status_code, response.text.replace(head, "")) for response in responses]


def test_a_user_can_neither_reach_nor_detect_another_s_head(tmp_path, single, tokens):
    (single / "heads/roberta.safetensors").write_bytes(b"damaged")
    with served(single, OWNER, tokens, learn=tmp_path / "learned") as client:
        assert {status for status, _ in probes(client, "robert")} == {401} == {client.get("/metrics").status_code}
        bob = learned(signed(client, BOB), "robert", ["a"], ["pos"])
        predicted(client, "robert"), predicted(client, "plain")

        unknown = probes(signed(client, ANNA), "nobody")
        assert probes(client, "robert") == probes(client, "roberta") == unknown
        assert [status for status, _ in unknown] == [404, 404, 403, 403, 403, 403, 403]
        assert [status for status, _ in probes(client, "plain")] == [200, 200, 403, 200, 403, 403, 403]
        predicted(client, "anna/copy")
        assert list(client.get("/heads").json()["heads"]) == ["anna/copy", "plain"]
        assert "robert" not in "".join(client.get(path).text for path in ("/heads", "/metrics", "/openapi.json"))
        series = [line for line in client.get("/metrics").text.splitlines() if not line.startswith("#")]
        assert series and all('head="anna/copy"' in line for line in series)

        assert learned(signed(client, OWNER), "robert") == bob
        assert 'head="robert"' in client.get("/metrics").text and "roberta" in client.get("/heads").text


def test_a_user_s_first_head_becomes_their_default_and_their_rate_spans_their_heads(tmp_path, single, tokens):
    with served(single, tokens=tokens, learn=tmp_path / "learned", feedback_a_minute=2) as client:
        assert signed(client, ANNA).get("/heads").json()["default"] == "plain"
        learned(client, "anna", ["a", "b"], ["pos", "neg"])
        unnamed = client.post("/predict", json={"texts": ["a"]}).json()["predictions"]
        assert unnamed == predicted(client, "anna", ["a"]) != predicted(client, "plain", ["a"])
        assert teach(client, "anna/more", ["a", "b"], ["pos", "neg"]).status_code == 429
        assert signed(client, BOB).get("/heads").json()["default"] == "plain"
        assert "plain" not in client.get("/openapi.json").text.replace("text/plain", "").replace("xplain", "")


def test_the_file_is_read_again_and_a_faulty_one_changes_nothing(tokens, caplog):
    users = TokenFile(tokens)
    tokens.write_text(USERS.replace(BOB, "c" * 20))
    assert (users.rights(BOB), users.rights("c" * 20).user) == (None, "bob")
    tokens.write_text("anna: {")
    assert users.rights(ANNA).user == "anna" and "kept the tokens" in caplog.text
    tokens.write_text("")
    assert users.rights(ANNA) is None and "lists no users" in caplog.text
    tokens.write_text(f"anna:\n  token: {ANNA}\n  heads:\n")
    assert users.rights(ANNA).heads == ()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"anna: {{token: {ANNA}, heads: [*]}}", "not valid YAML at line 1"),
        (f"- {ANNA}", "does not list users"),
        (f"anna: {ANNA}", "does not list users"),
        ("anna: {heads: [anna]}", "fault in token"),
        ("anna: {token: '007', heads: [anna]}", "16 or more"),
        (f"anna: {{token: [{ANNA}]}}", "fault in token"),
        (f"anna: {{token: {BOB}, {ANNA}: x}}", "unknown key"),
        (USERS.replace(BOB, ANNA), "'anna' and 'bob' have the same token"),
        (USERS.replace("bob:", "anna:"), "line 3 repeats a user"),
        (f"anna:\n  token: {ANNA}\n  heads: anna, anna/*", "put a list in brackets"),
        (f"anna:\n\ttoken: {ANNA}", "at line 2.*no tabs"),
        (USERS.replace("bob", "jörg"), "save it as UTF-8"),
        (None, "cannot read"),
    ],
    ids=range(13),
)
def test_a_faulty_file_is_told_its_cause_and_no_token(tmp_path, content, cause):
    if content:
        (tmp_path / "tokens.yaml").write_text(content, "latin-1")
    with pytest.raises(BranchFitError, match=cause) as refused:
        TokenFile(tmp_path / "tokens.yaml")
    assert "007" not in str(refused.value).replace(str(tmp_path), "")
