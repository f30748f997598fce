//! The table of rows. A row is named after the method that it times, and those on other arrays than ordinary ones begin
//! with `shared` or `gpu`.

use allcomm::Result;
use allcomm::table::{Collective, Combine, Counts, InPlace, Who};
use allcomm_types::units::Bytes;

use super::allocating::{Counted, SHAPED, Shaped};
use super::blocks::{Blocks, Input};
use super::bursts::{self, Form, Workload};
use super::collectives::{BesideBlocking, CollectiveCall};
use super::extremes::{Extreme, Finding, WithRank};
use super::farm::{Farm, TASKS};
use super::grid::{self, Cube};
use super::groups::{Group, Maker};
use super::halos::{Direction, Domain, HaloCall, SeveralFields, Use};
use super::many::Many;
use super::memories::{ArrayCall, Before, OnGpu, OnHost, OnShared};
use super::mesh::Mesh;
use super::messages::{IntoVec, RoundTrip, Shift, Together, Trip};
use super::redistributions::{Redistributed, Rooted};
use super::scalars::{Barrier, SCALARS, Scalar};
use super::serde_values::{Carrier, Values};
use super::sizes::{LONG, MEDIUM, SHORT, block_len};
use super::stream::{MESSAGES, MessageStream};
use super::strided::Strided;
use crate::bench::place::Place;
use crate::bench::programs::plain_messages::Mode;
use crate::bench::programs::steps::Figures;
use crate::bench::turns::Session;

const NO_DATA: &[usize] = &[0];
const ONE_VALUE: &[usize] = &[size_of::<f64>()];
const ALL_SIZES: &[usize] = &[SHORT, MEDIUM, LONG];

/// These are for the rows whose long calls would only repeat another row's.
const NOT_LONG: &[usize] = &[SHORT, MEDIUM];

/// Short calls take no notice of shared arrays.
const NOT_SHORT: &[usize] = &[MEDIUM, LONG];

const FORMS: [Form; 2] = [Form::Blocking, Form::Started];

/// What a row's data travel by.
#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    HostRoute,
    DeviceRoute,
    /// Messages of device arrays are staged on every route.
    DeviceMessages,
}

pub struct Row<'a> {
    pub name: String,
    pub sizes: Vec<usize>,
    pub path: Path,
    /// This times the row at a size. All ranks call it together.
    pub measure: Box<dyn Fn(usize) -> Result<Figures> + 'a>,
}

/// Returns every row, in the order in which they are timed.
pub fn rows(session: Session<'_>) -> Vec<Row<'_>> {
    let mut table = Table { session, place: Place::of(session.job), rows: Vec::new() };
    for &collective in Collective::ALL {
        table.add_collective(collective);
    }
    table.add_shorthands();
    table.add_messages();
    table.add_groups();
    let world = session.world;
    let place = table.place;
    table.add_halos("grid", &grid::SIZES, move |bytes| Cube::new(world, bytes));
    table.add_halos("indexed", ALL_SIZES, move |bytes| Ok(Mesh::new(place, bytes)));
    table.add_redistributions();
    // The threads of the GPU's driver and routes start only after the host's rows.
    table.rows.sort_by_key(|row| row.path != Path::HostRoute);
    table.rows
}

/// Returns the name of the method that is this `form` of the one with that `name`.
fn method(form: Form, name: &str) -> String {
    match form {
        Form::Blocking => name.into(),
        Form::Started => format!("start_{name}"),
    }
}

struct Table<'a> {
    session: Session<'a>,
    place: Place,
    rows: Vec<Row<'a>>,
}

impl<'a> Table<'a> {
    /// Adds a row. `make` gives its workload at a size, and all ranks call it together.
    fn add_on<W: Workload>(
        &mut self,
        path: Path,
        name: &str,
        sizes: &[usize],
        make: impl Fn(usize) -> Result<W> + 'a,
    ) {
        let session = self.session;
        let own_name = name.to_owned();
        let measure = Box::new(move |bytes| {
            let title = format!("{own_name} of {}", Bytes(bytes));
            let workload = session.job.together(make(bytes));
            bursts::measure(session, workload.map_err(|error| error.during(&title))?, bytes, &title)
        });
        self.rows.push(Row { name: name.into(), sizes: sizes.into(), path, measure });
    }

    fn add<W: Workload>(&mut self, name: &str, sizes: &[usize], make: impl Fn(usize) -> W + 'a) {
        self.add_on(Path::HostRoute, name, sizes, move |bytes| Ok(make(bytes)));
    }

    fn add_shared<C: ArrayCall>(&mut self, name: &str, make: impl Fn(usize) -> C + 'a) {
        let world = self.session.world;
        let name = format!("shared {name}");
        self.add(&name, NOT_SHORT, move |bytes| OnShared::new(world, make(bytes)));
    }

    fn add_gpu<C: ArrayCall>(
        &mut self,
        path: Path,
        name: &str,
        sizes: &[usize],
        make: impl Fn(usize) -> C + 'a,
    ) {
        let world = self.session.world;
        let on_gpu = move |bytes| OnGpu::new(world, make(bytes), Before::Nothing);
        self.add_on(path, &format!("gpu {name}"), sizes, on_gpu);
    }

    /// Adds the rows of a `collective` of the library's table, if it takes arrays or values.
    fn add_collective(&mut self, collective: Collective) {
        let Some(definition) = collective.definition() else { return };
        let world = self.session.world;
        let place = self.place;
        for form in FORMS {
            let name = method(form, collective.name());
            match collective {
                Collective::AllReduceMany => {
                    self.add(&name, ALL_SIZES, move |bytes| Many::new(world, form, bytes));
                }
                Collective::MaxWithRank => self.add_extremes(&name, Extreme::Max, form),
                Collective::MinWithRank => self.add_extremes(&name, Extreme::Min, form),
                Collective::BroadcastValue
                | Collective::GatherValue
                | Collective::AllGatherValue => {
                    let carrier = Carrier::Collective(collective, form);
                    self.add(&name, ALL_SIZES, move |bytes| {
                        Values::new(world, place, carrier, bytes)
                    });
                }
                _ if definition.counts == Counts::Learned => {
                    self.add(&name, ALL_SIZES, move |bytes| {
                        Counted::new(
                            world,
                            form,
                            Blocks::new(collective, Input::Apart, place, bytes),
                        )
                    });
                }
                _ => self.add_on_callers_arrays(collective, form),
            }
        }
    }

    fn add_on_callers_arrays(&mut self, collective: Collective, form: Form) {
        let definition = collective.definition().expect("the collective takes arrays");
        let world = self.session.world;
        let place = self.place;
        let name = method(form, collective.name());
        let call = move |input, bytes| {
            CollectiveCall::new(world, form, Blocks::new(collective, input, place, bytes))
        };
        let apart = move |bytes| call(Input::Apart, bytes);
        self.add(&name, ALL_SIZES, move |bytes| OnHost(apart(bytes)));

        // Of the gathers, only the all-gather has a method that works in place.
        let gathers_in_place =
            definition.in_place == InPlace::OwnBlock && definition.receivers == Who::All;
        if definition.in_place == InPlace::Overwrite || gathers_in_place {
            let name = match name.strip_suffix("_with") {
                Some(stem) => format!("{stem}_in_place_with"),
                None => format!("{name}_in_place"),
            };
            let sizes = if form == Form::Blocking { ALL_SIZES } else { NOT_LONG };
            self.add(&name, sizes, move |bytes| OnHost(call(Input::InPlace, bytes)));
        }
        if form == Form::Started && collective == Collective::AllReduce {
            let name = format!("{name} beside blocking");
            self.add(&name, &[SHORT], move |bytes| OnHost(BesideBlocking(apart(bytes))));
            self.add_gpu(Path::DeviceRoute, "start_all_reduce", NOT_LONG, apart);
        }
        if form == Form::Blocking && definition.combine != Combine::Closure {
            self.add_gpu(Path::DeviceRoute, &name, ALL_SIZES, apart);
            // `bench --memory shared` times the other collectives of equal blocks.
            if definition.counts == Counts::Given || collective == Collective::AllToAll {
                self.add_shared(&name, apart);
            }
        }
    }

    fn add_extremes(&mut self, name: &str, extreme: Extreme, form: Form) {
        let world = self.session.world;
        let with_rank =
            move |finding, bytes| WithRank { world, extreme, finding, len: block_len(bytes, 1) };
        if form == Form::Blocking {
            self.add(name, ONE_VALUE, move |bytes| with_rank(Finding::OfOneValue, bytes));
        }
        let name = format!("{name}_by_element");
        let sizes = if form == Form::Blocking { ALL_SIZES } else { NOT_LONG };
        self.add(&name, sizes, move |bytes| with_rank(Finding::ByElement(form), bytes));
    }

    /// Adds the barrier, and the methods that wrap a collective of the table.
    fn add_shorthands(&mut self) {
        let world = self.session.world;
        let place = self.place;
        let blocks = move |collective, bytes| Blocks::new(collective, Input::Apart, place, bytes);
        for form in FORMS {
            self.add(&method(form, "barrier"), NO_DATA, move |_| Barrier { world, form });
        }
        let scalar = move |collective, form| {
            move |bytes| Scalar::new(world, blocks(collective, bytes), form)
        };
        for (collective, name) in SCALARS {
            self.add(name, ONE_VALUE, scalar(collective, Form::Blocking));
        }
        let started_sum = scalar(Collective::AllReduce, Form::Started);
        self.add("start_all_reduce_scalar", ONE_VALUE, started_sum);
        for collective in SHAPED {
            let name = format!("{collective}_shaped");
            self.add(&name, ALL_SIZES, move |bytes| Shaped::new(world, blocks(collective, bytes)));
        }
    }

    fn add_messages(&mut self) {
        let world = self.session.world;
        let place = self.place;
        let round_trip = move |trip| move |bytes| RoundTrip::new(world, place, trip, bytes);
        let shift = move |together| move |bytes| Shift::new(world, place, together, bytes);
        self.add_in_every_memory("send and receive", round_trip(Trip::Plain));
        self.add_in_every_memory("send_receive", shift(Together::SendReceive));
        let started = shift(Together::Started(Mode::Standard));
        self.add_in_every_memory("start_send and start_receive", started);

        for (name, trip) in [
            ("send_synchronous", Trip::Synchronous),
            ("receive_any", Trip::FromAnyRank),
            ("probe and receive", Trip::Probed),
        ] {
            self.add(name, NOT_LONG, move |bytes| OnHost(round_trip(trip)(bytes)));
        }
        let synchronous = shift(Together::Started(Mode::Synchronous));
        self.add("start_send_synchronous", NOT_LONG, move |bytes| OnHost(synchronous(bytes)));
        self.add("receive_vec", ALL_SIZES, move |bytes| IntoVec(round_trip(Trip::Plain)(bytes)));
        self.add("send_value and receive_value", ALL_SIZES, move |bytes| {
            Values::new(world, place, Carrier::Messages, bytes)
        });
        let name = format!("start_send in a stream of {MESSAGES}");
        self.add(&name, ALL_SIZES, move |bytes| MessageStream::new(world, place, bytes));
        let name = format!("wait_any in a farm of {TASKS} tasks");
        self.add_on(Path::HostRoute, &name, ALL_SIZES, move |bytes| Farm::new(world, place, bytes));
        self.add_on(Path::HostRoute, "strided send_receive", ALL_SIZES, move |bytes| {
            Strided::new(world, place, bytes)
        });
    }

    fn add_in_every_memory<C: ArrayCall>(
        &mut self,
        name: &str,
        messages: impl Fn(usize) -> C + Copy + 'a,
    ) {
        self.add(name, ALL_SIZES, move |bytes| OnHost(messages(bytes)));
        self.add_shared(name, messages);
        self.add_gpu(Path::DeviceMessages, name, ALL_SIZES, messages);
    }

    fn add_groups(&mut self) {
        let session = self.session;
        for (name, maker) in [
            ("duplicate", Maker::Duplicate),
            ("split", Maker::Split),
            ("split_by_node", Maker::SplitByNode),
            ("subset", Maker::Subset),
        ] {
            let name = format!("group by {name}");
            self.add(&name, ONE_VALUE, move |_| Group::new(session, maker));
        }
    }

    fn add_redistributions(&mut self) {
        let world = self.session.world;
        let transpose = move |form, bytes| Redistributed::transpose(world, form, bytes);
        for form in FORMS {
            let name = format!("redistribution {}", method(form, "forward"));
            let on_host = move |bytes| transpose(form, bytes).map(OnHost);
            self.add_on(Path::HostRoute, &name, ALL_SIZES, on_host);
        }
        self.add_on(Path::HostRoute, "shared redistribution forward", NOT_SHORT, move |bytes| {
            Ok(OnShared::new(world, transpose(Form::Blocking, bytes)?))
        });
        self.add_on(Path::DeviceRoute, "gpu redistribution forward", ALL_SIZES, move |bytes| {
            OnGpu::new(world, transpose(Form::Blocking, bytes)?, Before::Nothing)
        });
        for (verb, call) in [("gather", Rooted::Gather), ("scatter", Rooted::Scatter)] {
            let on_host = move |bytes| Redistributed::rooted(world, call, bytes).map(OnHost);
            self.add_on(Path::HostRoute, &format!("grid halo {verb}"), ALL_SIZES, on_host);
        }
    }

    /// Adds the rows of one `kind` of halo. `domain` gives this rank's part at a size.
    fn add_halos<D: Domain>(
        &mut self,
        kind: &str,
        sizes: &[usize],
        domain: impl Fn(usize) -> Result<D> + Copy + 'a,
    ) {
        let world = self.session.world;
        let call = move |usage, bytes| Ok(HaloCall::new(world, domain(bytes)?, usage));
        let name = format!("{kind} halo made and used once");
        self.add_on(Path::HostRoute, &name, sizes, move |bytes| call(Use::Once, bytes).map(OnHost));

        let not_long = &sizes[..NOT_LONG.len()];
        for (verb, direction) in
            [("exchange", Direction::Exchange), ("accumulate", Direction::Accumulate)]
        {
            for form in FORMS {
                let name = format!("{kind} halo {}", method(form, verb));
                let call = move |bytes| call(Use::Again(direction, form), bytes);
                self.add_on(Path::HostRoute, &name, sizes, move |bytes| call(bytes).map(OnHost));
                let several = move |bytes| call(bytes).map(SeveralFields);
                self.add_on(Path::HostRoute, &format!("{name}_many"), not_long, several);
                // Only a short field is best copied whole, as the peer does.
                for (before, words) in [(Before::Nothing, ""), (Before::Kernel, " after a kernel")]
                {
                    let on_gpu = move |bytes| OnGpu::new(world, call(bytes)?, before);
                    self.add_on(
                        Path::DeviceRoute,
                        &format!("gpu {name}{words}"),
                        &sizes[..1],
                        on_gpu,
                    );
                }
            }
        }
    }
}
