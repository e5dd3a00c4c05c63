"""Which blocks are live and which are held. Nothing here knows a library, a policy or a report."""
