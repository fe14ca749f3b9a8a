"""HTTP requests to one model's URL, with timeouts, retries, a query budget and a secret token."""

import ipaddress
import json
import os
import re
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC
from email.utils import formatdate, parsedate_to_datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.settings.common import UrlLimits
from rlaudit.storage.pickles import parse_json

if TYPE_CHECKING:
    import httpx

TOKEN_VARIABLE = "RLAUDIT_TOKEN"
MAX_REPLY = 2**25
_MODEL_PATH = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?")
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE = 0.25
"""Seconds before the first retry. The pause doubles with each attempt (exponential backoff)."""
_LONGEST_PAUSE = 30.0


class OutOfQueriesError(InputError):
    """The budget does not cover the next request, which was not sent."""


class TooManyRowsError(InputError):
    """The server refused a request for its size."""


class Endpoint:
    def __init__(self, url: str, limits: UrlLimits) -> None:
        self.limits = limits
        self.queries = 0
        self.requests = 0
        self.version: str | None = None
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._token):
            raise InputError(
                f"{TOKEN_VARIABLE} holds a space or an unusual character. Set it again."
            )
        example = "Write it like https://host/v2/models/NAME."
        try:
            parts = urlsplit(url)
            host, _ = parts.hostname or "", parts.port
        except ValueError:
            raise InputError(f"The URL has no valid host and port. {example}") from None
        if "@" in parts.netloc or parts.query or parts.fragment:  # not echoed: it may be a secret
            raise InputError(
                "The URL has a password or a query, which every result would show. "
                f"Leave it out, and put a token in {TOKEN_VARIABLE}."
            )
        if not host or not (model := _MODEL_PATH.fullmatch(parts.path)):
            raise InputError(f"{self.without_token(url)} does not name a model. {example}")
        self.url = f"{parts.scheme}://{parts.netloc}{model[1]}"
        self._local = _is_loopback(host)
        exposed = self._token and parts.scheme == "http" and not self._local
        self.warnings = (f"The token went to {host} unencrypted. Use https.",) if exposed else ()

    def metadata(self) -> Any:
        """The model's metadata, which is empty if the server has none."""
        return self._request("GET", self.url, None, 0)

    def infer(self, request: dict[str, Any], rows: int) -> Any:
        body = json.dumps(request, separators=(",", ":")).encode()
        reply = self._request("POST", f"{self.url}/infer", body, rows)
        if isinstance(reply, dict) and reply.get("model_version") not in (None, ""):
            self._check_version(one_line(reply["model_version"], 40))
        return reply

    def _check_version(self, version: str) -> None:
        """Answers from two versions, as in a canary release, are not those of one policy."""
        if (first := self.version or version) != version:
            raise InputError(
                f"{self.url} answered from version {first} and then from version {version}. "
                f"Name one, as {self.url.partition('/versions/')[0]}/versions/{first}."
            )
        self.version = version

    def usage(self) -> dict[str, Any]:
        return {**vars(self.limits), "queries": self.queries, "requests": self.requests}

    def check_budget(self, rows: int) -> None:
        """Raise `OutOfQueriesError` unless the budget covers `rows` more observations."""
        if self.queries + rows > self.limits.max_queries:
            raise OutOfQueriesError(
                f"{self.url} needs at least {self.queries + rows:,} queries, which is over the "
                f"budget of {self.limits.max_queries:,}; {self.queries:,} were sent. "
                "Raise --max-queries."
            )

    def without_token(self, text: str) -> str:
        for form in (self._token, quote(self._token, safe=""), json.dumps(self._token)[1:-1]):
            text = text.replace(form, "[token]") if form else text
        return text

    @contextmanager
    def hiding_token(self) -> Iterator[None]:
        """Remove the token from any error and drop its cause, since a server may echo it."""
        failure = None
        try:
            with as_input_error(
                f"{self.url} could not be queried", "Check the URL and the server."
            ):
                yield
        except InputError as error:
            failure = type(error)(self.without_token(str(error)))
        if failure is not None:
            failure.__suppress_context__ = True
            raise failure

    @cached_property
    def _client(self) -> "httpx.Client":
        import httpx

        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        client = httpx.Client(
            headers=headers,
            timeout=self.limits.timeout,
            follow_redirects=False,
            # A transport of our own keeps this machine's traffic away from any proxy.
            transport=httpx.HTTPTransport() if self._local else None,
        )
        weakref.finalize(self, client.close)
        return client

    def _request(self, method: str, url: str, body: bytes | None, rows: int) -> Any:
        import httpx

        for attempt in range(self.limits.retries + 1):
            self.check_budget(rows)
            self.queries += rows
            self.requests += 1
            pause = _FIRST_PAUSE * 2 ** min(attempt, 10)
            try:
                response, content = self._exchange(method, url, body)
            except httpx.TimeoutException:
                problem = f"did not answer within {self.limits.timeout:g} seconds"
                fix = "Raise --timeout, or lower --batch-size."
            except httpx.TransportError as error:
                problem = f"could not be reached ({one_line(self.without_token(str(error)), 120)})"
                fix = "Check the URL, and that the server is running."
            else:
                if response.status_code not in _RETRYABLE_STATUSES:
                    return self._read(response, content, optional=body is None)
                problem = self._refusal(response, content)
                fix = "Try later, or raise --retries."
                pause = _retry_after(response.headers, pause)
            if attempt < self.limits.retries:
                time.sleep(min(pause, _LONGEST_PAUSE))
        tries = "1 try" if attempt == 0 else f"{attempt + 1} tries"
        raise InputError(f"{self.url} {problem}, in {tries}. {fix}")

    def _exchange(
        self, method: str, url: str, body: bytes | None
    ) -> tuple["httpx.Response", bytes]:
        import httpx

        deadline = time.monotonic() + self.limits.timeout
        content = bytearray()
        with self._client.stream(method, url, content=body) as response:
            for chunk in response.iter_raw():
                content += chunk
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the answer came too slowly")
                if len(content) > MAX_REPLY:
                    raise InputError(
                        f"The answer of {self.url} is over the limit of {MAX_REPLY // 2**20} MB. "
                        "Lower --batch-size."
                    )
        # The token is removed before any message is truncated, which could leave a part of it.
        secret = self._token if len(self._token) >= 8 and not self._token.isdecimal() else ""
        return response, bytes(content.replace(secret.encode(), b"[token]") if secret else content)

    def _read(self, response: "httpx.Response", content: bytes, *, optional: bool) -> Any:
        status = response.status_code
        if status == 200:
            with as_input_error(
                f"{self.url} did not answer in JSON", "Check that the URL names a model."
            ):
                return parse_json(content)
        if optional and status in (400, 404, 405, 501):
            return {}
        refusal = f"{self.url} {self._refusal(response, content)}."
        if 300 <= status < 400:
            raise InputError(f"{refusal} rlaudit follows no redirect: name the final URL.")
        if status in (401, 403):
            raise InputError(f"{refusal} Put a valid token in {TOKEN_VARIABLE}.")
        if status == 413 or (status == 400 and b"batch" in content.lower()):
            raise TooManyRowsError(f"{refusal} Raise the server's limit on a request.")
        raise InputError(f"{refusal} Check the model's name, and that it fits this environment.")

    def _refusal(self, response: "httpx.Response", content: bytes) -> str:
        text = one_line(self.without_token(content[: 2**16].decode(errors="replace")), 160)
        return f"answered with status {response.status_code}" + (f" ({text})" if text else "")


def _retry_after(headers: Mapping[str, str], otherwise: float) -> float:
    """The seconds that Retry-After asks for. A date is compared with the server's Date header."""
    header = headers.get("Retry-After", "")
    if header.isdecimal():
        return float(header)
    with suppress(ValueError, TypeError, OverflowError):
        now = parsedate_to_datetime(headers.get("Date") or formatdate(usegmt=True))
        until = parsedate_to_datetime(header)
        return max(otherwise, (until.replace(tzinfo=until.tzinfo or UTC) - now).total_seconds())
    return otherwise


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
