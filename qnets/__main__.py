from qnets.cli import main

raise SystemExit(main())
