"""One experiment across organisations. NVFlare gives the identities and carries the bytes."""
