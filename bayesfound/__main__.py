from bayesfound.cli import main

raise SystemExit(main())
