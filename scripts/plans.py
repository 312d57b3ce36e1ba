"""What `make run POLICY=paid-plans` adds to Envoy: a Redis, and a customer's signed token."""

import base64
import contextlib
import hashlib
import hmac
import json
import secrets
import tempfile
from pathlib import Path

from webhooks import redis

CLAIMS = {"org": "acme", "quota": 5, "cycle_start": "2026-01-31T00:00:00Z"}


def encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Plans:
    """Redis and the file with the signing key go when `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack, port: int) -> None:
        self.port, self.password, self.key = port, secrets.token_hex(16), secrets.token_bytes(32)
        keys = Path(stack.enter_context(tempfile.TemporaryDirectory()), "jwks.json")
        keys.write_text(json.dumps({"keys": [{"kty": "oct", "alg": "HS256", "k": encoded(self.key)}]}))
        self.render_options = [f"--jwks={keys}", f"--redis=127.0.0.1:{stack.enter_context(redis())}"]
        self.environment = {"TIDEGATE_SECRET": secrets.token_hex(16)}

    def status_setting(self) -> str:
        """A line for the policy. The shipped file has none, since its password would be known to all."""
        return f'status: {{token_sha256: "{hashlib.sha256(self.password.encode()).hexdigest()}"}}\n'

    def token(self) -> str:
        signed = ".".join(encoded(json.dumps(part).encode()) for part in [{"alg": "HS256"}, CLAIMS])
        return f"{signed}.{encoded(hmac.digest(self.key, signed.encode(), 'sha256'))}"

    def tell(self) -> None:
        print(f"\nThe token says {json.dumps(CLAIMS)}.")
        print(f"The password opens http://127.0.0.1:{self.port}/.tidegate. In another shell, first set:\n")
        print(f"  TOKEN={self.token()} PASSWORD={self.password}", flush=True)
