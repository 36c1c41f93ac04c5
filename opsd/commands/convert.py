"""`opsd convert`: prints any data file as native rows. It loads no model, and opens no image."""

import logging
import sys

from opsd.config import DataSettings
from opsd.data import Source, as_native_json, describe_unread, unread_columns
from opsd.errors import UserError, as_plain_text


def convert(settings: DataSettings) -> None:
    logging.basicConfig(format="warning: %(message)s")
    source = Source(settings.train[0], "opsd convert", settings, fetch=lambda url: url)
    bad, unread = 0, dict[str, None]()
    for index in range(len(source)):
        try:
            for example in source.examples(index):
                unread |= unread_columns(example.roles)
                sys.stdout.buffer.write(f"{as_native_json(example)}\n".encode(errors="backslashreplace"))
        except UserError as error:
            print(as_plain_text(str(error)), file=sys.stderr)
            bad += 1
    sys.stdout.flush()
    if unread:
        print(as_plain_text(f"warning: {describe_unread(unread)}"), file=sys.stderr)
    if bad:
        raise UserError(f"{bad} of {len(source)} rows are bad, and were not printed.")
