"""One engine: its health, the prober that keeps it current, and the calls that are made to it. It knows no control."""
