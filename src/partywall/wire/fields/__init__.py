"""A decision for every field of each route: passed, dropped or refused. `docs/fields.md` is drawn from these."""
