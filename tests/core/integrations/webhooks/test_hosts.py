"""Nothing here is called: these are only the rules."""

import random

import pytest

from megatune_core.errors import InvalidRequestError, ServiceError
from megatune_core.integrations.webhooks.hosts import allowed_url
from megatune_core.settings import Settings, read_settings

SETTINGS = Settings(webhook_hosts=" Hooks.test, *.team.test:443 127.0.0.1:8080,[::1],xn--bcher-kva.test,")


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.test",
        "HTTP://HOOKS.test:9/a b?token=1",
        "https://a.b.team.test/",
        "http://127.0.0.1:8080/",
        "http://[::1]:5/",
        "https://bücher.test/",
    ],
)
def test_a_listed_host_is_allowed(url):
    assert allowed_url(SETTINGS, url).scheme in ("http", "https")


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("https://a.hooks.test/", "a.hooks.test:443 is not in MEGATUNE_WEBHOOK_HOSTS"),
        ("https://hooks.test.other.test/", "is not in"),
        ("https://other.test/hooks.test", "is not in"),
        ("https://other.test#@hooks.test", "is not in"),
        ("https://team.test/", "is not in"),
        ("https://myteam.test/", "is not in"),
        ("http://a.team.test/", "a.team.test:80 is not in"),
        ("http://127.0.0.1:8081/", "is not in"),
        ("https://me:pw@hooks.test/", "a user or a password"),
        ("https://hooks.test@other.test/", "a user or a password"),
        ("https://other.test\\.team.test/", "must look like"),
        ("https://*.team.test/", "must look like"),
        ("https://hooks.test:0/", "must look like"),
        ("https://hooks.test:65536/", "must look like"),
        ("https://hooks.test/a\nb", "must look like"),
        ("https://xn--.team.test/", "must look like"),
        ("ftp://hooks.test/", "must look like"),
        ("hooks.test/path", "must look like"),
        ("", "must look like"),
    ],
)
def test_any_other_url_is_refused_with_the_cause(url, says):
    with pytest.raises(InvalidRequestError, match=says) as raised:
        allowed_url(SETTINGS, url)
    assert raised.value.param == "url"


def test_by_default_every_url_is_refused():
    with pytest.raises(InvalidRequestError, match="Webhooks are off"):
        allowed_url(Settings(), "http://127.0.0.1:8080/")


def test_whatever_passes_has_a_listed_host():
    settings, rng, passed = Settings(webhook_hosts="hooks.test"), random.Random(0), 0
    pieces = [
        *"@:/\\#?.%[] \t\N{IDEOGRAPHIC FULL STOP}é",
        "hooks.test",
        "hooks.test",
        "other.test",
        "xn--",
        "80",
        "::",
    ]
    for _ in range(5000):
        try:
            url = allowed_url(settings, "http://" + "".join(rng.choices(pieces, k=rng.randint(1, 5))))
        except InvalidRequestError:
            continue
        assert (url.raw_host, url.userinfo) == (b"hooks.test", b"")
        passed += 1
    assert passed > 100


@pytest.mark.parametrize("hosts", ["https://hooks.test", "hooks.test/path", "*", "::1", '["hooks.test"]'])
def test_a_setting_that_could_match_nothing_is_named(monkeypatch, hosts):
    monkeypatch.setenv("MEGATUNE_WEBHOOK_HOSTS", f"a.test,{hosts}")
    with pytest.raises(ServiceError) as raised:
        read_settings()
    assert str(raised.value).startswith(f"MEGATUNE_WEBHOOK_HOSTS: {hosts!r} is not a host.")
