"""Keys, other sites' pages, CORS and TLS."""

import signal
import socket
import ssl

import anthropic
import httpx
import openai
import pytest
import trustme

from loadstone.errors import SettingsError
from loadstone.server.settings import ServerSettings
from loadstone.server.tls import tls_context
from tests.server.harness import CHAT, HELLO, NAME, refusal, serving, wait_until

MODELS = "/v1/models"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, content-type"}
OPEN = {"get /", "get /health", "get /ping", "post /ping", "get /version", "get /metrics", "get /docs"}


@pytest.fixture(scope="module")
def keyed(tiny_folder):
    with serving(tiny_folder, server={"api_key": ["first", "second"], "root_path": "/llm"}) as served:
        yield served


def test_every_route_needs_the_key_but_those_for_monitoring(keyed):
    paths = keyed.web.get("/openapi.json").json()["paths"]
    routes = {f"{method} {path}" for path, methods in paths.items() for method in methods}
    for root in ("", "/llm"):
        replies = {route: keyed.web.request(route.split()[0], root + route.split()[1]) for route in routes}
        assert len(replies) > 30
        assert {route for route, reply in replies.items() if reply.status_code != 401} == OPEN & routes


@pytest.mark.parametrize("headers", [{"Authorization": "bearer  first"}, {"x-api-key": "second"}])
def test_any_of_the_keys_admits(keyed, headers):
    assert keyed.web.get(MODELS, headers=headers).is_success
    assert keyed.web.get(f"/llm{MODELS}", headers=headers).is_success


@pytest.mark.parametrize("value", [b"Bearer firs", b"Bearer", b"Basic first", b"first", b"Bearer \xff"])
def test_other_keys_do_not(keyed, value):
    assert "Authorization: Bearer" in refusal(keyed.web.get(MODELS, headers={"Authorization": value}), 401)


def test_real_clients_understand_the_refusal_and_pass_with_the_key(keyed):
    with pytest.raises(openai.AuthenticationError):
        keyed.client.models.list()
    assert keyed.client.with_options(api_key="second").models.list().data
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=keyed.url, api_key="wrong", http_client=direct) as client:
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client.messages.create(model=NAME, messages=HELLO, max_tokens=1)
        assert refused.value.body["error"]["type"] == "authentication_error"
        assert client.with_options(api_key="first").messages.create(model=NAME, messages=HELLO, max_tokens=1).id


@pytest.mark.parametrize("key", ["", " ", "key\n", "clé"])
def test_a_key_that_no_client_could_send_is_refused_without_showing_it(key):
    with pytest.raises(SettingsError, match="printable ASCII"):
        ServerSettings(api_key=["good", key])


def test_with_a_key_any_site_may_ask_and_read_the_refusal(keyed):
    site = {"Origin": "https://site.example", "Host": "proxy.example"}
    preflight = keyed.web.options(CHAT, headers=site | PREFLIGHT)
    assert preflight.is_success and "authorization" in preflight.headers["access-control-allow-headers"]
    refused = keyed.web.get(MODELS, headers=site)
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "*")


@pytest.mark.parametrize("host", ["site.example", "localhost.site.example", "127.0.0.1.site.example:80", "[", ""])
def test_a_keyless_server_refuses_other_names(served, host):
    assert "--allowed-hosts" in refusal(served.web.get(MODELS, headers={"Host": host}), 403)


@pytest.mark.parametrize(
    "origin", ["https://site.example", "null", "http://localhost@site.example", "http://192.0.2.1"]
)
def test_a_keyless_server_refuses_other_sites_pages(served, origin):
    reply = served.web.post(CHAT, json={"messages": HELLO}, headers={"Origin": origin})
    assert "--allowed-origins" in refusal(reply, 403) and "access-control-allow-origin" not in reply.headers
    assert served.web.options(CHAT, headers={"Origin": origin, **PREFLIGHT}).status_code == 403


@pytest.mark.parametrize("name", ["localhost", "LOCALHOST:3000", "127.0.0.1:1", "[::1]:8000", "app.localhost"])
def test_a_keyless_server_answers_this_machines_pages(served, name):
    reply = served.web.get(MODELS, headers={"Host": name, "Origin": f"http://{name}"})
    assert reply.is_success and reply.headers["access-control-allow-origin"] == f"http://{name}"


def test_the_flags_admit_a_proxy_and_a_site_and_no_others(tiny_folder):
    flags = {"allowed_hosts": ["Proxy.example"], "allowed_origins": ["https://Site.example/"]}
    with serving(tiny_folder, server=flags) as served:
        proxy = {"Host": "proxy.example:443", "Origin": "https://proxy.example"}
        assert served.web.get(MODELS, headers=proxy).is_success
        reply = served.web.options(CHAT, headers={"Origin": "https://site.example", **PREFLIGHT})
        assert reply.headers["access-control-allow-origin"] == "https://site.example"
        for headers in ({"Host": "site.example"}, {"Origin": "http://site.example"}):
            assert served.web.get(MODELS, headers=headers).status_code == 403


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def files(authority, tmp_path):
    own = authority.issue_cert("127.0.0.1")
    pems = {
        "ssl_certfile": own.cert_chain_pems[0],
        "ssl_keyfile": own.private_key_pem,
        "ssl_ca_certs": authority.cert_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in pems}


@pytest.mark.parametrize("wants_certificate", [False, True])
def test_tls(tiny_folder, authority, files, wants_certificate):
    trusting = ssl.create_default_context()
    authority.configure_trust(trusting)
    with serving(tiny_folder, server={**files, "ssl_cert_reqs": 2 * wants_certificate}) as served:
        url, body = f"https://127.0.0.1:{served.port}{CHAT}", {"messages": HELLO, "max_tokens": 2, "stream": True}
        with pytest.raises(httpx.TransportError):
            served.web.get("/health")
        if wants_certificate:
            with pytest.raises(httpx.TransportError):
                httpx.post(url, json=body, verify=trusting, trust_env=False)
            authority.issue_cert("client.example").configure_cert(trusting)
        assert httpx.post(url, json=body, verify=trusting, trust_env=False).text.endswith("[DONE]\n\n")


def test_sigterm_passes_over_a_tls_connection_that_is_closing(tiny_folder, authority, files):
    trusting = ssl.create_default_context()
    authority.configure_trust(trusting)
    with (
        serving(tiny_folder, server=files) as served,
        trusting.wrap_socket(socket.create_connection(("127.0.0.1", served.port)), server_hostname="127.0.0.1") as tls,
    ):
        tls.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        assert tls.recv(12) == b"HTTP/1.1 200"
        served.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: served.engine.failure)


def test_bad_tls_settings_name_the_fix(files):
    for changes, said in [
        ({"ssl_certfile": None}, "--ssl-certfile"),
        ({"ssl_keyfile": "absent.pem"}, "no file absent.pem"),
        ({"ssl_keyfile": files["ssl_ca_certs"]}, "the key must be"),
        ({"ssl_ca_certs": None, "ssl_cert_reqs": 2}, "--ssl-ca-certs"),
    ]:
        with pytest.raises(SettingsError, match=said):
            tls_context(ServerSettings(**files | changes))
