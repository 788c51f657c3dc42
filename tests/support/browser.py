"""Headless Chromium, driven over its DevTools protocol."""

import asyncio
import base64
import contextlib
import itertools
import os
import signal
import subprocess

import aiohttp

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
    "--ignore-certificate-errors",  # A user accepts the self-signed certificate.
    "--use-fake-ui-for-media-stream",
    "--use-fake-device-for-media-stream",
    "--allow-loopback-in-peer-connection",
    "--disable-features=WebRtcHideLocalIpsWithMdns",
]


class Page:
    def __init__(self, socket):
        self._socket = socket
        self._ids = itertools.count(1)
        self.errors = []
        """Uncaught exceptions and content security policy violations."""

    async def send_command(self, method, **params):
        request_id = next(self._ids)
        await self._socket.send_json({"id": request_id, "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=90)).get("id") != request_id:
            detail = message.get("params", {})
            if "exceptionDetails" in detail or detail.get("entry", {}).get("source") == "security":
                self.errors.append(detail)
        return message.get("result", {})

    async def open(self, url):
        await self.send_command("Page.navigate", url=url)
        await self.wait_until("document.readyState === 'complete' && location.href !== 'about:blank'")

    async def reload(self):
        await self.evaluate("window.isPreviousDocument = true")
        await self.send_command("Page.reload")
        await self.wait_until("!window.isPreviousDocument && document.readyState === 'complete'")

    async def resize(self, width, height, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": width < 600}
        await self.send_command("Emulation.setDeviceMetricsOverride", **size)

    async def evaluate(self, script):
        reply = await self.send_command(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True, userGesture=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply.get("result", {}).get("value")

    async def wait_until(self, script, timeout_seconds=90):
        for _ in range(timeout_seconds * 10):
            if value := await self.evaluate(script):
                return value
            await asyncio.sleep(0.1)
        raise AssertionError(f"Timed out waiting for: {script}\n{await self.evaluate('document.body.innerText')}")

    async def wait_for_text(self, selector, text):
        await self.wait_until(
            f"document.querySelector({selector!r})?.innerText.toLowerCase().includes({text.lower()!r})"
        )

    async def click(self, selector):
        await self.wait_until(f"document.querySelector({selector!r})?.matches(':enabled:not([hidden])')")
        await self.evaluate(f"document.querySelector({selector!r}).click()")

    async def click_at(self, selector, fraction):
        """Click with the mouse, at this fraction of the element's width."""
        box = await self.evaluate(f"""(() => {{
            const element = document.querySelector({selector!r});
            element.scrollIntoView({{block: "center"}});
            return element.getBoundingClientRect().toJSON();
        }})()""")
        point = {"x": box["x"] + fraction * box["width"], "y": box["y"] + box["height"] / 2}
        for event_type in ("mousePressed", "mouseReleased"):
            await self.send_command("Input.dispatchMouseEvent", type=event_type, button="left", clickCount=1, **point)

    async def press_key(self, key):
        code, text = {"Tab": (9, ""), "Enter": (13, "\r"), "Escape": (27, "")}[key]
        await self.send_command(
            "Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, text=text
        )
        await self.send_command("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    async def set_value(self, selector, value):
        """Set an input's or a select's value, as a user's choice does."""
        await self.evaluate(f"""Object.assign(document.querySelector({selector!r}), {{value: {value!r}}})
            .dispatchEvent(new Event("change"))""")

    async def get_texts(self, selector):
        return await self.evaluate(f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)")

    async def capture_screenshot(self):
        """Return the viewport as PNG bytes."""
        return base64.b64decode((await self.send_command("Page.captureScreenshot"))["data"])


@contextlib.asynccontextmanager
async def launch_chromium(profile_directory, camera_video=None):
    """Yield a page in a new browser, whose fake camera plays the Y4M file `camera_video`."""
    flags = [*FLAGS, f"--user-data-dir={profile_directory}"]
    if camera_video:
        flags.append(f"--use-file-for-fake-video-capture={camera_video}")
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    process = await asyncio.create_subprocess_exec(
        "chromium", *flags, "about:blank", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    )
    try:
        port_file = profile_directory / "DevToolsActivePort"
        async with asyncio.timeout(90):
            while not (port_file.exists() and (lines := port_file.read_text().split())):
                assert process.returncode is None, "Chromium did not start"
                await asyncio.sleep(0.1)
        async with aiohttp.ClientSession() as http:
            tab = await (await http.put(f"http://127.0.0.1:{lines[0]}/json/new")).json()
            async with http.ws_connect(tab["webSocketDebuggerUrl"], max_msg_size=0) as socket:
                page = Page(socket)
                for method in ("Runtime.enable", "Log.enable", "Page.bringToFront"):
                    await page.send_command(method)
                yield page
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
