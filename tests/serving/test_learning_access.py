"""What a client may change in a service that learns, with a token and without."""

import shutil
import stat

import pytest
from support.deployed import TEXTS, random_head, served, wait_until
from support.feedback import as_owner, contents, learned, predicted, state, teach
from support.runs import ROOT

from branchfit.serving.learning.store import OWNER_TOKEN

pytestmark = pytest.mark.usefixtures("prompt")
ANNA, BOB = "a" * 16, "b" * 16


@pytest.fixture
def learn(tmp_path):
    return tmp_path / "learned"


def start(client, head, **options):
    return teach(client, head, ["a"], ["pos"], **options)


def undoings(client, head, **options):
    return [
        client.post("/restore", json={"head": head, "version": 0}, **options),
        client.delete("/feedback", params={"head": head}, **options),
    ]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer guessed"}])
def test_without_a_token_a_client_teaches_its_own_head_and_changes_nothing_else(single, learn, headers):
    (single / "heads/damaged.safetensors").write_bytes(b"cut short")
    with served(single, learn=learn) as client:
        learned(as_owner(client, learn), "team", ["a"], ["pos"])
    with served(single, learn=learn, default="main") as client:
        client.headers.update(headers)
        assert learned(client, "anna", ["a"], ["pos"])["version"] == 1
        files, answers = contents(learn), predicted(client, "plain")
        refused = [
            teach(client, "plain", TEXTS[:6], ["pos"] * 6, base=None, redefine=["neg", "pos"]),
            *(start(client, shared) for shared in ("plain", "damaged", "main", "team")),
            *undoings(client, "anna"),
            *undoings(client, "team"),
        ]
        assert {response.status_code for response in refused} == {403}
        assert all(OWNER_TOKEN in response.text and str(learn) not in response.text for response in refused)
        assert contents(learn) == files and predicted(client, "plain") == answers

        as_owner(client, learn)
        allowed = [start(client, "plain"), start(client, "anna"), *undoings(client, "anna")]
        assert {response.status_code for response in allowed} == {200}


def test_a_head_that_gets_a_file_of_its_name_is_shared_from_then_on(single, learn):
    with served(single, learn=learn) as client:
        learned(client, "urgent", ["a"], ["pos"])
        random_head(single, "urgent")
        wait_until(lambda: "urgent" in client.service.folder.heads.loaded)
        assert start(client, "urgent").status_code == 403


def test_users_heads_from_release_0_2_still_learn_without_a_token(learn):
    released = ROOT / "tests/released/release-0.2"
    shutil.copytree(released / "learn", learn)
    with served(released / "fitted", learn=learn) as client:
        statuses = [teach(client, head, ["a"], ["billing"], base=None).status_code for head in ("ann", "label")]
        assert statuses == [200, 403]
        assert [record.name for record in client.service.learned.records.values() if record.needs_token] == ["label"]


def test_a_service_that_other_machines_can_reach_answers_all_and_learns_from_its_owner_alone(single, learn):
    with served(single, learn=learn, loopback=False) as client:
        assert predicted(client, "plain")
        refused = start(client, "anna")
        assert refused.status_code == 403 and "other machines" in refused.text
        assert start(as_owner(client, learn), "anna").status_code == 200


def test_a_page_of_another_site_changes_nothing_even_on_loopback(single, learn):
    pages = [{"Sec-Fetch-Site": "same-site"}, {"Origin": "http://localhost:3000"}, {"Host": "rebound.example"}]
    with served(single, learn=learn) as client:
        learned(client, "anna", ["a"], ["pos"])
        before = state(client, "anna")
        for headers in pages:
            responses = [start(client, "anna", headers=headers), *undoings(client, "anna", headers=headers)]
            assert {response.status_code for response in responses} == {403}
        # A browser sends a token to another site only if this is allowed.
        asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in client.options("/feedback", headers=asking).headers
        assert state(client, "anna") == before


def test_the_owner_s_token_is_private_lasts_and_opens_no_service_that_has_tokens(single, learn):
    with served(single, learn=learn):
        token = (learn / OWNER_TOKEN).read_text()
    assert len(token) == 32 and stat.S_IMODE((learn / OWNER_TOKEN).stat().st_mode) == 0o600
    with served(single, learn=learn):
        assert (learn / OWNER_TOKEN).read_text() == token
    with served(single, "another", learn=learn) as client:
        assert start(as_owner(client, learn), "anna").status_code == 401
    (learn / OWNER_TOKEN).write_text("\n")
    with served(single, learn=learn):
        assert (learn / OWNER_TOKEN).read_text() not in ("\n", token)


def test_clients_without_a_token_share_a_limit_of_heads_that_the_owner_s_do_not_fill(single, learn):
    with served(single, learn=learn, learned_heads_a_user=2) as client:
        as_owner(client, learn)
        assert [start(client, name).status_code for name in "abc"] == [200] * 3
        del client.headers["Authorization"]
        assert [start(client, name).status_code for name in "defd"] == [200, 200, 403, 200]
        assert "limit of 2 heads" in start(client, "f").text


def test_each_user_has_a_limit_of_heads(tmp_path, single, learn):
    tokens = tmp_path / "tokens.yaml"
    tokens.write_text(
        f"anna: {{token: {ANNA}, heads: anna/*, shared: plain}}\n"
        f"bob: {{token: {BOB}, heads: bob/*, shared: plain, max_heads: 3}}\n"
    )
    with served(single, tokens=tokens, learn=learn, learned_heads_a_user=2) as client:
        client.headers["Authorization"] = f"Bearer {BOB}"
        assert [start(client, f"bob/{name}").status_code for name in "abcd"] == [200, 200, 200, 409]
        client.headers["Authorization"] = f"Bearer {ANNA}"
        assert [start(client, f"anna/{name}").status_code for name in "abca"] == [200, 200, 409, 200]
        client.delete("/feedback?head=anna/a").raise_for_status()
        assert start(client, "anna/c").status_code == 200


def test_an_idle_connection_outlasts_a_load_balancer_s(single):
    with served(single) as client:
        assert client.server.config.timeout_keep_alive > 60
