"""An operator's tools that use the gateway's parts, and that no request passes through."""
