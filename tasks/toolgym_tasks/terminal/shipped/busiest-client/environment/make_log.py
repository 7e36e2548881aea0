"""The client with the most requests, and the one with the most 404s, are not the answer."""

import random

requests = [("heron", 200)] * 90 + [("heron", 500)] * 7 + [("otter", 404)] * 40 + [("otter", 503)] * 9
requests += [("lynx", 502)] * 6 + [("lynx", 500)] * 6 + [("lynx", 200)] * 20 + [("stoat", 200)] * 30
rng = random.Random(0)
rng.shuffle(requests)
for client, status in requests:
    print(client, f"/items/{rng.randint(400, 599)}", status)
