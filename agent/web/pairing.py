"""Prints the URL of the page. The token is written only to a terminal, never to a log."""

import logging
import sys
from urllib.parse import urlencode

import segno

from agent.utils.urls import is_loopback
from agent.web.sites import Site
from agent.web.whip import get_endpoint_path

log = logging.getLogger(__name__)


def log_site_address(site: Site) -> None:
    log.info("The page is at %s", " and ".join(f"{origin}/" for origin in site.origins))
    for source in site.sources:
        log.info("%s accepts WHIP at %s%s", source.name, site.origins[0], get_endpoint_path(source))
    if site.token_file:
        log.info("To sign in, open /?token=TOKEN with the token in %s", site.token_file)
    print_pairing_code(site)


def print_pairing_code(site: Site) -> None:
    """If stderr is a terminal, print the sign-in link, and its QR code unless the site is on loopback."""
    if not sys.stderr.isatty():
        return
    link = f"{site.origins[0]}/?{urlencode({'token': site.token})}"
    if not is_loopback(site.host):
        print("Scan this with a phone on the same network:", file=sys.stderr)
        segno.make_qr(link).terminal(out=sys.stderr, compact=True)
    # A configured token is not printed, because the user may also use it as a password.
    if not site.token_file:
        link = f"{site.origins[0]}/?token=YOUR_TOKEN"
    # A clicked link becomes an argument of the browser process, which other accounts can read in `ps`.
    print(f"Paste this link into a browser: {link}", file=sys.stderr)
