#!/bin/sh
fetch='import urllib.request as web; print(web.urlopen("http://127.0.0.1:8000/status", timeout=2).read().decode().strip())'
reward=0
for _ in 1 2 3 4; do # the server may still be starting
  if [ "$(python3 -I -c "$fetch" 2>/dev/null)" = ready ]; then reward=1; break; fi
  sleep 1
done
echo $reward > /logs/verifier/reward.txt
