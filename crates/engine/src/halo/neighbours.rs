//! One rank's halos on one communicator, and keeping their exchanges moving.
//!
//! An exchange is *attended* while its caller is in a call, with the fields at hand. Nothing here keeps their
//! addresses: an exchange that is left alone, and that any thread may then move on, uses only its own buffers.

use std::sync::Arc;

use allcomm_reduce::{Stores, fold};
use allcomm_shm::duplex::Duplex;
use allcomm_types::{Error, ErrorKind, Reduction, Result};
use rustc_hash::FxHashMap;

use super::cells::{Edge, OWNED};
use super::lane::{AtHand, Flow, Header, Lane};
use crate::model::stats::Traffic;
use crate::transport::comm::Comm;

/// The caller's fields, on the host.
#[derive(Clone, Copy)]
pub(crate) enum Fields<'a> {
    Whole(&'a [*mut u8]),
    /// Only the edges' cells, of `count` fields whose elements have that `size`. Those of an edge are in one piece, in
    /// an order that its neighbour shares.
    Packed {
        start: *mut u8,
        size: usize,
        count: usize,
    },
}

impl<'a> Fields<'a> {
    #[inline]
    fn cells(self, edge: &'a Edge, kind: usize) -> AtHand<'a> {
        match self {
            Self::Whole(addresses) => AtHand::Scattered(&edge.cells[kind], addresses),
            Self::Packed { start, size, count } => {
                AtHand::Packed(start.wrapping_add(edge.first[kind] * count * size), size)
            }
        }
    }
}

struct Exchange {
    edges: Arc<[Edge]>,
    flows: Vec<Flow>,
    /// The bytes of a cell.
    size: usize,
    /// The fields that the buffers have room for.
    room: u16,
    header: Header,
    is_attended: bool,
    /// Its halo has been dropped.
    is_orphan: bool,
}

#[derive(Default)]
pub(crate) struct Halos {
    lanes: Vec<Lane>,
    lane_of: FxHashMap<usize, usize>,
    slots: Vec<Option<Exchange>>,
    /// The slots of the exchanges under way, oldest first.
    moving: Vec<usize>,
    /// Neighbours are out of step, so no exchange can follow.
    failure: Option<Error>,
    /// That failure, if it came with nobody attending, until the communicator has been ended.
    pub unheard: Option<Error>,
}

impl Halos {
    /// Makes a lane to `peer`, and returns whether there was none.
    pub fn add_lane(&mut self, peer: usize) -> bool {
        let is_new = *self.lane_of.entry(peer).or_insert(self.lanes.len()) == self.lanes.len();
        self.lanes.extend(is_new.then(|| Lane::new(peer)));
        is_new
    }

    /// Both ends do this, or neither, before the lane's first exchange.
    pub fn use_rings(&mut self, peer: usize, rings: Duplex) {
        self.lanes[self.lane_of[&peer]].rings = Some(rings);
    }

    /// Gives a slot to a halo whose `edges` all have lanes, with buffers for one field.
    pub fn add(&mut self, edges: Arc<[Edge]>, size: usize) -> Result<usize> {
        let flows = edges.iter().map(|edge| Flow::on(self.lane_of[&edge.peer])).collect();
        let mut exchange = Exchange {
            edges,
            flows,
            size,
            room: 0,
            header: Header::default(),
            is_attended: false,
            is_orphan: false,
        };
        exchange.make_room(1, &self.lanes)?;
        let slot = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        self.slots.resize_with(self.slots.len().max(slot + 1), || None);
        self.moving.reserve(self.slots.len());
        self.slots[slot] = Some(exchange);
        Ok(slot)
    }

    /// An exchange under way goes on.
    pub fn remove(&mut self, slot: usize) {
        match &mut self.slots[slot] {
            Some(exchange) if self.moving.contains(&slot) => exchange.is_orphan = true,
            exchange => *exchange = None,
        }
    }

    #[inline]
    pub fn is_moving(&self, slot: usize) -> bool {
        self.moving.contains(&slot)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.moving.is_empty()
    }

    /// Begins an exchange in a slot that has none under way. If it `stays`, it is attended with the same fields
    /// until it is over. Otherwise they are not read again.
    ///
    /// # Safety
    /// They are as many as `header` says, have the edges' cells, and can be read.
    #[inline]
    pub unsafe fn begin(
        &mut self,
        (slot, header): (usize, Header),
        fields: Fields,
        stays: bool,
        comm: &Comm,
        traffic: &mut Traffic,
    ) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let exchange = self.slots[slot].as_mut().expect("the halo keeps its slot");
        exchange.make_room(header.carried(), &self.lanes)?;
        exchange.header = header;
        exchange.is_attended = stays;
        self.moving.push(slot);
        let [sent, received] = header.kinds();
        for (edge, flow) in exchange.edges.iter().zip(&mut exchange.flows) {
            for (payload, kind, sends) in
                [(&mut flow.out, sent, true), (&mut flow.incoming, received, false)]
            {
                let cells = edge.cells[kind].len();
                payload.reset(cells * usize::from(header.carried()), exchange.size);
                let bytes = cells * usize::from(header.fields) * exchange.size;
                traffic.of(sends).count(bytes, Default::default());
            }
            flow.begin(&mut self.lanes[flow.lane], comm)?;
        }
        for (edge, flow) in exchange.edges.iter().zip(&mut exchange.flows) {
            let lane = &mut self.lanes[flow.lane];
            let cells = fields.cells(edge, sent);
            // SAFETY: the caller's promise.
            unsafe {
                let has_rings = lane.rings.is_some();
                while has_rings && flow.send(lane, header, Some(cells))? && !stays {}
                if !(flow.out.is_over || has_rings && stays) {
                    flow.pack(lane, comm, header, cells)?;
                }
            }
        }
        Ok(())
    }

    /// Moves the exchange in `slot` on, from the fields if it began to stay, and into them if they are given. Returns
    /// whether it is over; otherwise it must be attended again.
    ///
    /// # Safety
    /// Both are as for [`begin`](Self::begin), and `into` can be written.
    #[inline]
    pub unsafe fn attend(
        &mut self,
        slot: usize,
        [from, into]: [Option<Fields>; 2],
        comm: &Comm,
        activity: &mut u64,
    ) -> Result<bool> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let exchange = self.slots[slot].as_mut().expect("the halo keeps its slot");
        // SAFETY: the caller's promise.
        let is_over = unsafe { exchange.step(&mut self.lanes, [from, into], comm, activity) }?;
        exchange.is_attended = !is_over;
        if is_over {
            self.moving.retain(|&other| other != slot);
        }
        Ok(is_over)
    }

    /// Folds what the reverse exchange in `slot` has brought into the owned cells, in the order of the edges.
    ///
    /// # Safety
    /// It is over, was attended with no fields to write, and these are as for `attend`.
    pub unsafe fn accumulate(&mut self, slot: usize, fields: &[*mut u8], reduction: Reduction) {
        let Exchange { edges, flows, size, .. } =
            self.slots[slot].as_mut().expect("the halo keeps its slot");
        for (edge, flow) in edges.iter().zip(flows) {
            let cells = &edge.cells[OWNED];
            let totals = flow.out.at(0);
            for (index, field) in fields.chunks(1).enumerate() {
                for run in cells.distinct() {
                    let theirs = flow.incoming.at(index * cells.len() + run.start);
                    // SAFETY: the caller's promise, and the idle buffer has room for either kind of cell.
                    unsafe {
                        cells.copy::<true>(field, run.clone(), totals);
                        fold(
                            reduction,
                            2,
                            &[totals, theirs],
                            totals,
                            run.len() * *size,
                            Stores::Cached,
                        );
                        cells.copy::<false>(field, run, totals);
                    }
                }
            }
        }
    }

    /// Moves on the exchanges that nobody attends.
    #[inline]
    pub fn advance(&mut self, comm: &Comm, activity: &mut u64) {
        let mut index = 0;
        while let Some(&slot) = self.moving.get(index) {
            let exchange = self.slots[slot].as_mut().expect("it is under way");
            // SAFETY: there are no fields.
            let step =
                |it: &mut Exchange| unsafe { it.step(&mut self.lanes, [None; 2], comm, activity) };
            match Some(exchange).filter(|exchange| !exchange.is_attended).map(step) {
                None | Some(Ok(false)) => index += 1,
                Some(Ok(true)) => {
                    self.moving.remove(index);
                    self.slots[slot].take_if(|exchange| exchange.is_orphan);
                }
                Some(Err(error)) => {
                    self.fail(&error);
                    self.unheard = Some(error);
                }
            }
        }
    }

    /// Ends every exchange, and all later ones.
    #[cold]
    pub fn fail(&mut self, cause: &Error) {
        self.failure.get_or_insert_with(|| cause.clone());
        for slot in self.moving.drain(..) {
            let flows = self.slots[slot].iter_mut().flat_map(|exchange| &mut exchange.flows);
            flows
                .flat_map(|flow| [&mut flow.out, &mut flow.incoming])
                .for_each(|payload| payload.withdraw());
        }
    }

    /// The first neighbour that the exchange in `slot` is waiting for.
    pub fn awaited(&self, slot: usize) -> Option<usize> {
        let flows = self.slots[slot].as_ref()?.flows.iter().filter(|flow| !flow.is_over());
        flows.min_by_key(|flow| flow.incoming.is_over).map(|flow| self.lanes[flow.lane].peer)
    }

    pub fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.lanes.iter().map(|lane| lane.peer)
    }

    /// The exchanges that this rank has begun with `peer`.
    pub fn begun_with(&self, peer: usize) -> u32 {
        self.lane_of.get(&peer).map_or(0, |&lane| self.lanes[lane].begun)
    }

    /// `peer` will see through the exchanges that it has `begun`, or else none.
    pub fn peer_left(&mut self, peer: usize, cause: &Error, begun: Option<u32>) {
        if let Some(&lane) = self.lane_of.get(&peer) {
            self.lanes[lane].end = Some((cause.clone(), begun));
        }
    }

    /// Lets go of the rings, once all ranks have left. Returns whether no payload can still be on its way.
    pub fn shut(&mut self) -> bool {
        self.lanes.iter_mut().for_each(|lane| lane.rings = None);
        let is_level = |lane: &Lane| lane.end.as_ref().is_none_or(|end| end.1 == Some(lane.begun));
        self.failure.is_none() && self.lanes.iter().all(is_level)
    }
}

impl Exchange {
    #[inline]
    fn make_room(&mut self, fields: u16, lanes: &[Lane]) -> Result<()> {
        for (edge, flow) in
            self.edges.iter().zip(&mut self.flows).take_while(|_| fields > self.room)
        {
            let cells = edge.cells[0].len().max(edge.cells[1].len());
            let bytes = cells.saturating_mul(self.size * usize::from(fields));
            flow.out.reserve(bytes, &lanes[flow.lane])?;
            flow.incoming.reserve(bytes, &lanes[flow.lane])?;
        }
        self.room = self.room.max(fields);
        Ok(())
    }

    /// Moves each edge on by a record each way, which keeps little in the rings, until none moves.
    #[inline]
    unsafe fn step(
        &mut self,
        lanes: &mut [Lane],
        [from, into]: [Option<Fields>; 2],
        comm: &Comm,
        activity: &mut u64,
    ) -> Result<bool> {
        let header = self.header;
        let [sent, received] = self.header.kinds();
        loop {
            let before = *activity;
            let mut is_over = true;
            let mut departure = None;
            for (edge, flow) in self.edges.iter().zip(&mut self.flows) {
                let lane = &mut lanes[flow.lane];
                if lane.rings.is_some() || comm.allows_this_thread() {
                    // SAFETY: the promise made to `attend`.
                    let (has_sent, has_received) = unsafe {
                        let has_sent =
                            flow.send(lane, header, from.map(|fields| fields.cells(edge, sent)))?;
                        (
                            has_sent,
                            flow.receive(
                                lane,
                                header,
                                into.map(|fields| fields.cells(edge, received)),
                            )?,
                        )
                    };
                    let has_received = has_received.map_err(|theirs| {
                        out_of_step([(lane.peer, theirs), (comm.rank, header)])
                    })?;
                    *activity += u64::from(has_sent | has_received);
                }
                if !flow.is_over() {
                    is_over = false;
                    departure = departure.or_else(|| flow.departure(lane).cloned());
                }
            }
            if is_over || *activity == before {
                return departure.map_or(Ok(is_over), Err);
            }
        }
    }
}

#[cold]
fn out_of_step([(peer, theirs), (rank, ours)]: [(usize, Header); 2]) -> Error {
    let message = format!(
        "rank {peer} {theirs}, but rank {rank} {ours}; neighbours must make the same exchanges in the same order"
    );
    Error::new(ErrorKind::Mismatch, message).blaming([peer])
}
