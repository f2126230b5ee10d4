//! What the sweep times. Every size that is not a KV shape or a model's is drawn from the run's seed.

use farside_harness::{
    orders::{Load, Method, Stage},
    shape::Shape,
};
use fastrand::Rng;
use std::time::Duration;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const KV: [(u64, u64); 5] = [(4096, 256), (4096, 4 * KIB), (1024, 32 * KIB), (64, MIB), (1, 256 * MIB)];

/// One load. It gives a cell, or a few that share their turns.
#[derive(Clone)]
pub struct Trial {
    pub suite: &'static str,
    pub name: String,
    pub load: Load,
}

/// Trials that the same processes can run.
pub struct Group {
    pub stage: Stage,
    /// Each side keeps to half of the cores, and other threads spin on the target's.
    pub busy: bool,
    /// Whether Farside's other interfaces take part.
    pub variants: bool,
    pub trials: Vec<Trial>,
}

/// One batch at a time, with its notification.
pub fn plain(shape: Shape, write: bool) -> Load {
    Load { shape, write, notify: true, lanes: 1, flight: 1, targets: 1, both_ways: false, method: Method::Cold }
}

pub fn describe(shape: &Shape) -> String {
    let size = |bytes| farside_cli::units::size(bytes as usize);
    let largest = shape.largest.map(|largest| format!(" to {}", size(largest))).unwrap_or_default();
    let runs = if shape.run > 1 { format!(", runs of {}", shape.run) } else { String::new() };
    format!("{} x {}{largest}{runs}", shape.count, size(shape.size))
}

/// A trial that needs more than the region is left out.
pub fn all(seed: u64, region: u64) -> Vec<Group> {
    let mut list = List { rng: Rng::with_seed(seed), trials: Vec::new() };
    let main = Stage { region, lanes: 1, targets: 1, huge_pages: true };
    let quarter = Stage { region: region / 4, ..main };
    let mut group = |stage: Stage, busy, variants, fill: &[fn(&mut List)]| {
        fill.iter().for_each(|fill| fill(&mut list));
        let fits = |trial: &Trial| trial.load.shape.span() <= stage.region / trial.load.windows();
        let trials = list.trials.drain(..).filter(fits).collect();
        Group { stage, busy, variants, trials }
    };
    vec![
        group(main, false, true, &[List::kv, List::sizes, List::shapes, List::hot, List::messages, List::flights]),
        group(Stage { huge_pages: false, ..quarter }, false, false, &[List::small_pages]),
        group(Stage { lanes: 8, ..main }, false, false, &[List::threads]),
        group(Stage { targets: 32, region: region / 16, ..main }, false, false, &[List::peers]),
        group(quarter, true, false, &[List::busy]),
    ]
}

struct List {
    rng: Rng,
    trials: Vec<Trial>,
}

impl List {
    fn add(&mut self, suite: &'static str, name: impl Into<String>, load: Load) {
        self.trials.push(Trial { suite, name: name.into(), load });
    }

    /// A write and a read.
    fn both(&mut self, suite: &'static str, name: &str, load: Load) {
        self.add(suite, format!("write {name}"), Load { write: true, ..load });
        self.add(suite, format!("read {name}"), Load { write: false, ..load });
    }

    fn shape(&mut self, name: &str, shape: Shape) {
        self.both("shapes", name, plain(shape, true));
    }

    /// Between 0.7 and 1.4 times `value`.
    fn about(&mut self, value: u64) -> u64 {
        (value as f64 * 2_f64.powf(self.rng.f64() - 0.5)).round() as u64
    }

    /// About that many blocks of about that size, which is a multiple of `grain`.
    fn near(&mut self, count: u64, size: u64, grain: u64) -> Shape {
        Shape::new(self.about(count), self.about(size).next_multiple_of(grain))
    }

    fn kv(&mut self) {
        let mut shapes = Vec::from(KV.map(|(count, size)| Shape::new(count, size)));
        shapes.insert(2, Shape { run: 16, ..shapes[1] });
        shapes.into_iter().for_each(|shape| self.both("kv", &describe(&shape), plain(shape, true)));
    }

    fn sizes(&mut self) {
        for size in [3, 6, 9, 12, 15, 18, 21, 24, 26].map(|power| 1 << power) {
            let shape = Shape::new((64 * MIB / size).min(4096), size);
            self.both("sizes", &describe(&shape), plain(shape, true));
        }
    }

    fn shapes(&mut self) {
        for (count, size) in KV {
            let shape = self.near(count, size, 16);
            self.shape(&format!("about {}", describe(&Shape::new(count, size))), shape);
        }
        for (name, count, size) in [("tiny", 4096, 24), ("small", 2048, 1500), ("large", 48, 700 * KIB)] {
            let shape = self.near(count, size, 1);
            self.shape(&format!("unaligned, {name}"), Shape { size: shape.size | 1, unaligned: true, ..shape });
        }
        for (name, count, size, largest) in [("small", 4096, 8, 4 * KIB), ("wide", 1024, 64, 256 * KIB)] {
            let (shape, largest) = (self.near(count, size, 1), Some(self.about(largest)));
            self.shape(&format!("mixed sizes, {name}"), Shape { largest, unaligned: true, ..shape });
        }
        for (count, size) in [(1, 64), (1, 4 * KIB), (1, 64 * KIB), (1, MIB), (16, 4 * KIB), (128, 256)] {
            let shape = self.near(count, size, 8);
            self.shape(&format!("about {}", describe(&Shape::new(count, size))), shape);
        }
        let size = self.about(48);
        self.shape("a million entries", Shape::new(1_000_000, size));
        self.add("scaling", "entries, 1x", plain(Shape::new(100_000, size), true));
        self.add("scaling", "entries, 10x", plain(Shape::new(1_000_000, size), true));

        let (run, size) = (self.about(24), self.about(KIB).next_multiple_of(16));
        let runs = Shape { run, ..Shape::new(run * self.about(128), size) };
        self.shape("runs", runs);
        self.shape("reversed runs", Shape { reversed: true, ..runs });

        // A page holds 16 tokens of 8 heads of 128 halves, in 32 layers of K and V; or with tensor parallelism, of one
        // head. DeepSeek-V3 has 61 layers of 576 halves a token, in pages of 64 tokens or of one.
        let models = [
            ("Llama-3-8B", 64, 32 * KIB, 24),
            ("Llama-3-8B, an eighth", 64, 4 * KIB, 64),
            ("DeepSeek-V3", 61, 64 * 1152, 12),
            ("DeepSeek-V3, by token", 61, 1152, 256),
        ];
        for (name, layers, page, pages) in models {
            let count = layers * self.about(pages);
            self.shape(name, Shape { layers, ..Shape::new(count, page) });
        }
    }

    fn hot(&mut self) {
        for (count, size) in [(16, 4 * KIB), (1, 256 * KIB), (384, 4 * KIB), (128, 32 * KIB), (16, MIB)] {
            let load = Load { method: Method::Hot, ..plain(self.near(count, size, 64), true) };
            self.both("shapes", &format!("hot, about {}", describe(&Shape::new(count, size))), load);
        }
    }

    fn messages(&mut self) {
        let (word, bare) = (Load { notify: false, ..plain(Shape::new(1, 8), true) }, plain(Shape::new(0, 1), true));
        self.both("messages", "8 B", word);
        self.both("messages", "8 B, 64 at once", Load { flight: 64, ..word });
        self.add("messages", "fetch-add", Load { method: Method::FetchAdd, ..word });
        for (name, idle) in [("warm", Duration::ZERO), ("after idling", Duration::from_micros(1500))] {
            self.add("messages", format!("notification, {name}"), Load { method: Method::Latency(idle), ..bare });
        }
    }

    /// The small batch and the large one that each kind of load is tried with.
    fn loads(&mut self, suite: &'static str, name: &str, change: impl Fn(Load) -> Load) {
        for (size_name, count, size) in [("small", 64, KIB), ("large", 256, 32 * KIB)] {
            let load = change(plain(self.near(count, size, 64), true));
            self.both(suite, &format!("{name}, {size_name}"), load);
        }
    }

    fn flights(&mut self) {
        self.loads("load", "8 in flight", |load| Load { flight: 8, ..load });
        self.loads("load", "both ways", |load| Load { both_ways: true, ..load });
    }

    fn small_pages(&mut self) {
        self.loads("shapes", "small pages", |load| load);
    }

    fn threads(&mut self) {
        for lanes in [2, 8] {
            self.loads("load", &format!("{lanes} threads"), |load| Load { lanes, ..load });
        }
        let large = Load { notify: false, ..plain(Shape::new(1, 1 << 30), true) };
        for (name, method) in [("same thread", Method::Behind), ("another thread", Method::Beside)] {
            self.add("load", format!("notification behind 1 GiB, {name}"), Load { method, ..large });
        }
    }

    fn peers(&mut self) {
        let load = plain(self.near(128, 4 * KIB, 64), true);
        self.both("load", "32 peers", Load { targets: 32, ..load });
        self.add("scaling", "peers, 1x", Load { targets: 3, ..load });
        self.add("scaling", "peers, 10x", Load { targets: 30, ..load });
    }

    fn busy(&mut self) {
        self.loads("load", "busy target", |load| load);
    }
}
