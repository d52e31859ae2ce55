"""The far side of the sandbox. It runs in other processes and imports nothing else from sekisho.

Those may be any Python from 3.9 on.

    host ── fork server ── warden ── worker ── whatever the program starts

The fork server starts with an empty environment and never sees code or data. The warden stays outside the
confinement, watches the totals that rlimits cannot, and ends everything when the host lets go of its leash. The
worker confines itself and then runs programs.
"""
