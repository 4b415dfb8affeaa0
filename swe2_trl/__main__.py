from swe2_trl.cli import main

raise SystemExit(main())
