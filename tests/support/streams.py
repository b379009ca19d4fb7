"""Feeding a drift alarm as a server does."""


def images_until_alarm(alarm, values, step=100):
    """Look after every `step` images. Return how many it took to ring, or None."""
    for start in range(0, len(values), step):
        alarm.observe(values[start : start + step])
        if alarm.ringing:
            return min(start + step, len(values))
    return None
