"""A foreign web page, and a client without the key, get nothing."""

import pytest

from tests.servers import running

ROUTE, BODY = "/v1/completions", b'{"prompt": "Hi.", "max_tokens": 1}'
APP = "https://app.example.org"


@pytest.fixture(scope="module")
def bundle(tiny):
    return tiny("t5", max_length=14).bundle


@pytest.fixture(scope="module")
def site(bundle):
    with running(bundle) as site:
        yield site


def status(site, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return site.http.post(ROUTE, content=BODY, headers=named | {"Content-Type": "text/plain"}).status_code


@pytest.mark.parametrize("origin", [APP, "null", "http://localhost:3000", "http://127.0.0.1"])
def test_a_page_of_another_origin_is_refused(site, origin):
    assert status(site, Origin=origin) == status(site, Origin=origin, Sec_Fetch_Site="same-site") == 403
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in site.http.options(ROUTE, headers=asked).headers


def test_our_own_page_is_answered_even_behind_a_proxy(site):
    assert status(site, Origin=f"http://127.0.0.1:{site.port}") == 200
    assert status(site, Origin=APP, Sec_Fetch_Site="same-origin") == 200


@pytest.mark.parametrize(
    "host",
    ["evil.example", "EVIL.example:80", "localhost.evil.example", "127.0.0.1.nip.io", "a.b@localhost", "["],
)
def test_a_name_that_anyone_could_point_here_is_refused(site, host):
    assert status(site, Host=host, Origin=f"http://{host}", Sec_Fetch_Site="same-origin") == 403
    assert site.http.get("/metrics", headers={"Host": host}).status_code == 403


@pytest.mark.parametrize(
    "host",
    [
        "localhost:9",
        "[::1]:9",
        "10.1.2.3",
        "blockdraft",
        "mt.default.svc.cluster.local",
        "host.docker.internal",
    ],
)
def test_an_address_or_a_private_name_is_answered(site, host):
    assert status(site, Host=host) == 200


def test_named_origins_and_hosts_are_answered_with_cors(bundle):
    with running(bundle, allow_origin=(f"{APP}/",), allow_host=("MT.example.org",)) as site:
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = site.http.options(ROUTE, headers={"Origin": APP} | asked)
        answer = site.http.post(ROUTE, content=BODY, headers={"Origin": APP, "Host": "mt.example.org:8000"})
        for response in (preflight, answer):
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == APP
        assert status(site, Origin="https://app.example.org.evil.example") == 403


def test_an_origin_without_a_scheme_is_refused_at_the_start(cli, bundle):
    assert "such as https://example.org" in cli("serve", bundle, "--allow-origin=example.org").stderr


def test_no_route_tells_a_models_name_without_the_key(bundle):
    with running(bundle, names=["project-x"], api_key="sesame\n") as site:
        key = {"Authorization": "Bearer sesame"}
        assert site.http.post(ROUTE, content=BODY, headers=key).status_code == 200
        paths = [route.path_format for route in site.server.config.app.routes]
        assert len(paths) > 20
        for path in paths:
            for method in ("GET", "POST"):
                assert "project-x" not in site.http.request(method, path.format(name="x", version=1)).text
        assert site.http.get("/v2/models/x/ready").status_code == 401
        assert 'blockdraft_requests_total{status="200"} 1.0' in site.http.get("/metrics").text
        assert 'total{model="project-x",status="200"} 1.0' in site.http.get("/metrics", headers=key).text
