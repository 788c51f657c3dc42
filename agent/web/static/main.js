// Each module renders one part of the page. They share state only through store.js.

import "./status.js";
import "./frame.js";
import "./controls.js";
import "./publish.js";
import "./teach.js";
import "./day.js";
import "./activities.js";
import "./timeline.js";
import "./vocabulary.js";
import "./search.js";
import "./event_stream.js";
