"""`opsd convert`: prints any data file as native rows. It loads no model, and opens no image."""

import logging
import sys

from opsd.config import DataSettings
from opsd.data import Source, as_native_json, describe_unread, unread_columns
from opsd.errors import UserError, as_plain_text


def convert(settings: DataSettings) -> None:
    """Print each example of the first `data.train` source as a line of opsd's native JSONL.

    Bad rows and unused columns are reported on stderr. If any row is bad, a `UserError` is raised at the end.
    """
    logging.basicConfig(format="warning: %(message)s")
    source = Source(settings.train[0], "opsd convert", settings, fetch=lambda url: url)
    bad_rows = 0
    unused_columns: dict[str, None] = {}  # an ordered set
    for index in range(len(source)):
        try:
            for example in source.examples(index):
                unused_columns |= unread_columns(example.roles)
                line = f"{as_native_json(example)}\n"
                sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
        except UserError as error:
            print(as_plain_text(str(error)), file=sys.stderr)
            bad_rows += 1
    sys.stdout.flush()

    if unused_columns:
        print(as_plain_text(f"warning: {describe_unread(unused_columns)}"), file=sys.stderr)
    if bad_rows:
        raise UserError(f"{bad_rows} of {len(source)} rows are bad, and were not printed.")
