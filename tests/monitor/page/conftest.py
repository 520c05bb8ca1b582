import pytest

from support.browser import Replay, Tab, chromium


# Playwright keeps an event loop running in this thread, which must not outlast these tests.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def replay():
    replay = Replay()
    yield replay
    replay.close()


@pytest.fixture
def open_tab(browser):
    """A console error fails the test. Ask for this after a server, so that tabs close first."""
    tabs = []

    def open_tab(url, **options):
        tabs.append(Tab(browser, url, **options))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.close()
    assert [error for tab in tabs for error in tab.errors] == []
