"""The version of this package, and of what it computes with."""

VERSION = "0.1.0"


def versions() -> dict[str, str]:
    import jax  # Not at the top, since importing the package alone must not start to load JAX.
    import jaxlib

    device = jax.local_devices()[0]
    return {
        "wscat_jax": VERSION,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "device": device.device_kind,
        "platform": " ".join(device.client.platform_version.split()),
    }
