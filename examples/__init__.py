"""Programs that use torchnorm. The tests import them."""
