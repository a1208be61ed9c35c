"""What the campaign runs. Each workload is built by name, for a device, and is then a step.

This package imports only torch and itself. It is copied beside the campaign's tests, where the
plugin treats it as it treats a user's code.
"""

from collections.abc import Callable

Step = Callable[[], object]
