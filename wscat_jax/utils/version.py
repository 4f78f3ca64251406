"""The version of this package, and of the libraries and the device that it computes with."""

VERSION = "0.2.0"


def versions() -> dict[str, str]:
    """Returns the versions of wscat-jax, JAX and the platform, and the kind of the first device."""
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
