"""The `exact` policy: every step is one device's step, with its batch split by speed."""
