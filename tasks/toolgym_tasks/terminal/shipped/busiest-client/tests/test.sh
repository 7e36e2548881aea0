#!/bin/sh
if [ "$(tr -d '[:space:]' < /app/answer.txt)" = lynx ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
