"""Holds cells, or a running server, against a tracer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.api.arguments import StrPath, as_path, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.api.sweep_grid import GridRequest, readable_lines, typed_lines
from harness.core.settings import MAX_TRACER_MINUTES
from harness.util.errors import UsageError

CONCURRENCY = 64
MAX_CONCURRENCY = 512
TIMEOUT_S = 600.0
URL_BUNDLE = Path("reports", "verify-url")


@checked
@isolated()
def verify(
    *overrides: str,
    minutes: float | None = None,
    seed: int | None = None,
    full_map: bool = False,
    config_dir: StrPath | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    checkout: StrPath | None = None,
    base: str | None = None,
    url: str | None = None,
    tracer: StrPath | Mapping[str, Any] | None = None,
    out: StrPath | None = None,
    concurrency: int | None = None,
    timeout: float | None = None,
    allow_reset: bool = False,
    check: bool = False,
    **keys: Any,
) -> Result:
    """Holds each cell of a grid against its tracer's exact logits, and writes the report. Takes what `sweep` takes.

    With `checkout`, it tests the change in that git working tree since `base`, and chooses the cells itself.
    With `url`, it judges the server there, which serves the folder `tracer`, and a replay script goes to `out`.
    `minutes` goes on drawing requests for that long, and `full_map` goes on after the first alarm.
    """
    if base is not None and checkout is None:
        raise UsageError("--base goes with --checkout")
    if checkout is not None and (url is not None or check):
        raise UsageError("--checkout takes neither --url nor --check")
    if url is None:
        request = GridRequest(config_dir, dry_run, check, quiet, verify=True)
        if (tracer and not isinstance(tracer, Mapping)) or out or concurrency or timeout or allow_reset:
            error = UsageError("--tracer, --out, --concurrency, --timeout and --allow-reset go with --url")
            request.withdraw_report(readable_lines(overrides, keys), error)
            raise error
        settings = {"minutes": minutes, "seed": seed, "full_map": full_map or None}
        if isinstance(tracer, Mapping):
            settings.update(tracer)
        keys["tracer"] = {name: value for name, value in settings.items() if value is not None}
        if checkout is None:
            return request.run(overrides, keys)

        from harness.api.verify_checkout import verify_checkout

        return verify_checkout(as_path(checkout), base, typed_lines(overrides, keys), request)

    model = keys.pop("model", None)
    if overrides or keys or config_dir or dry_run or check:
        raise UsageError(
            "--url judges a server as it runs, so it takes no overrides, --config-dir, --dry-run or --check"
        )
    if tracer is None or isinstance(tracer, Mapping):
        raise UsageError("--url needs --tracer DIR, the folder that `kvharness tracer` wrote and the server serves")
    if minutes is not None and not 0 <= minutes <= MAX_TRACER_MINUTES:
        raise UsageError(f"--minutes {minutes}: expected a number from 0 to {MAX_TRACER_MINUTES}")
    if concurrency is not None and not 0 < concurrency <= MAX_CONCURRENCY:
        raise UsageError(f"--concurrency must be from 1 to {MAX_CONCURRENCY}")
    if timeout is not None and not 0 < timeout <= 86_400:
        raise UsageError("--timeout must be above 0, at most 86400")

    from harness.api.verify_url import verify_url

    return verify_url(
        url,
        as_path(tracer),
        URL_BUNDLE if out is None else as_path(out),
        model and str(model),
        concurrency=concurrency or CONCURRENCY,
        seed=seed or 0,
        minutes=minutes or 0,
        full_map=full_map,
        timeout=timeout or TIMEOUT_S,
        allow_reset=allow_reset,
    )
