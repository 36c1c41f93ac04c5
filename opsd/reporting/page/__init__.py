"""`opsd report`: one HTML page from the files in run folders. It needs no torch."""
