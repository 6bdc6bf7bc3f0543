import shutil

import pytest
from review.drivers import ChromiumDriver, FirefoxDriver
from review.review_page import ReviewPage

WINDOW_SIZE = {"width": 1000, "height": 680}


def find_program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on the PATH")


# Each module closes its browsers: Playwright's event loop must not outlive these tests, whatever order they run in.
@pytest.fixture(scope="module")
def chromium():
    """Yield one driver for all tests, because a new browser context takes seconds of CPU time."""
    from playwright.sync_api import sync_playwright

    executable = find_program("chromium", "chromium-browser", "google-chrome")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"]) as browser,
    ):
        yield ChromiumDriver(browser.new_context(offline=True).new_page())


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    """Yield the WebDriver session and its download directory."""
    from selenium import webdriver

    download_directory = tmp_path_factory.mktemp("downloads")
    options = webdriver.FirefoxOptions()
    options.binary_location = find_program("firefox-esr", "firefox")
    for argument in ("-headless", f"--width={WINDOW_SIZE['width']}", f"--height={WINDOW_SIZE['height'] + 90}"):
        options.add_argument(argument)
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(download_directory))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    options.set_preference("security.fileuri.strict_origin_policy", True)  # The default, which geckodriver disables.
    with webdriver.Firefox(options, webdriver.FirefoxService(find_program("geckodriver"))) as session:
        yield session, download_directory


@pytest.fixture
def driver(request, tmp_path_factory):
    if getattr(request, "param", "chromium") == "firefox":
        session, download_directory = request.getfixturevalue("firefox")
        shutil.rmtree(download_directory)
        download_directory.mkdir()
        return FirefoxDriver(session, download_directory)
    chromium = request.getfixturevalue("chromium")
    chromium.reset(WINDOW_SIZE, tmp_path_factory.mktemp("downloads"))
    return chromium


@pytest.fixture
def page(driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield ReviewPage(driver)
    assert not driver.errors
