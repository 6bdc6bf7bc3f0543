"""One interface to two browsers.

Chromium runs under Playwright. Firefox runs under Selenium, because Playwright needs a WebDriver BiDi command that
Firefox ESR lacks.
"""

import time


def wait_until(get_value, timeout=20):
    deadline = time.monotonic() + timeout
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"condition still false after {timeout} s"
        time.sleep(0.02)
    return value


class ChromiumDriver:
    def __init__(self, page):
        self.page = page
        self.errors = []
        self.download_directory = None
        self._session = page.context.new_cdp_session(page)
        self.page.on("pageerror", self.errors.append)
        self.page.on(
            "request", lambda request: request.url.startswith(("file:", "blob:")) or self.errors.append(request)
        )
        self.page.on("dialog", lambda dialog: dialog.accept())

    def reset(self, window_size, download_directory):
        """Forget the previous test. In Chromium, all pages on file:// share their storage."""
        self.page.goto("about:blank")
        self._session.send("Storage.clearDataForOrigin", {"origin": "file://", "storageTypes": "indexeddb"})
        self.page.set_viewport_size(window_size)
        self.errors.clear()
        self.download_directory = download_directory

    def load(self, url):
        self.page.goto(url)

    def evaluate(self, expression):
        return self.page.evaluate(expression)

    def click(self, selector):
        self.page.click(selector)

    def press(self, combination):
        self.page.keyboard.press(combination)

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up()

    def upload(self, selector, path):
        self.page.set_input_files(selector, path)

    def take_screenshot(self):
        return self.page.screenshot()

    def download(self, selector, cancel):
        with self.page.expect_download() as event:
            self.click(selector)
        if cancel:
            event.value.cancel()
            return None
        path = self.download_directory / event.value.suggested_filename
        assert not path.exists(), "a browser would number this name, and the command would read the earlier file"
        event.value.save_as(path)
        return path


class FirefoxDriver:
    def __init__(self, webdriver, download_directory):
        self._webdriver = webdriver
        self.errors = []
        self.download_directory = download_directory

    def load(self, url):
        self._webdriver.get(url)

    def evaluate(self, expression):
        # The page's own eval sees its top-level `let` and `const` bindings.
        return self._webdriver.execute_script("return window.eval(arguments[0])", expression)

    def click(self, selector):
        self._webdriver.find_element("css selector", selector).click()

    def press(self, combination):
        from selenium.webdriver import ActionChains, Keys

        names = combination.replace("Arrow", "").replace("Page", "Page_").split("+")
        keys = [name if len(name) == 1 else getattr(Keys, name.upper()) for name in names]
        actions = ActionChains(self._webdriver)
        for key in keys:
            actions.key_down(key)
        for key in reversed(keys):
            actions.key_up(key)
        actions.perform()

    def drag(self, start, end):
        from selenium.webdriver.common.actions.action_builder import ActionBuilder

        actions = ActionBuilder(self._webdriver, duration=0)
        actions.pointer_action.move_to_location(*map(round, start)).pointer_down()
        actions.pointer_action.move_to_location(*map(round, end)).pointer_up()
        actions.perform()

    def upload(self, selector, path):
        self._webdriver.find_element("css selector", selector).send_keys(str(path))

    def take_screenshot(self):
        return self._webdriver.get_screenshot_as_png()

    def download(self, selector, cancel):
        """WebDriver cannot cancel a download, so `cancel` deletes the file. The page cannot tell the difference."""

        def list_complete_files():
            paths = set(self.download_directory.glob("*.jsonl*"))
            is_complete = all(path.suffix == ".jsonl" and path.exists() and path.stat().st_size for path in paths)
            return paths if is_complete else set()

        earlier_paths = list_complete_files()
        self.click(selector)
        (path,) = wait_until(lambda: list_complete_files() - earlier_paths)
        return path.unlink() if cancel else path
