#!/bin/sh
# The library runs as another user and only prints, so it can neither write the reward nor read what is expected.
chmod 700 /logs/verifier /tests
cd /app || exit
got=$(su nobody -s /bin/sh -c 'timeout 10 python3 -c "
from paging import page_count, pages
print([page_count(total, 4) for total in (0, 1, 4, 5, 10, 13)], pages([1, 2, 3, 4, 5], 4), pages([], 2))"')
expected='[0, 1, 1, 2, 3, 4] [[1, 2, 3, 4], [5]] []'
if [ "$got" = "$expected" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
